# The hook is `make lint` itself, so it runs the same tools and versions as CI.
repos:
  - repo: local
    hooks:
      - id: lint
        name: ruff check, ruff format --check and mypy
        entry: make lint
        language: system
        pass_filenames: false
        files: \.(py|md|toml|cfg)$
