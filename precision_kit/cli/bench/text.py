"""Results as text."""

import textwrap

from precision_kit.cli.bench.measure import Record, has_failed
from precision_kit.cli.bench.suites import SUITES

LEGEND = "Speed is relative to each case's first line: the median over the rounds, and their middle half."


def heading(results: Record) -> str:
    """The hardware and the versions, in two lines."""
    hardware, backend = results["hardware"], f"int8 backend: {results['backend']}"
    if "instruction_set" in results:
        backend += f" ({results['instruction_set']})"
    if hardware["kind"] == "CPU":
        where = (
            f"CPU figures, which say nothing about a GPU: {hardware['name']}, threads: {hardware['threads']}"
        )
    else:
        where = f"{hardware['name']}, compute capability {hardware['capability']}"
    versions = ", ".join(f"{name} {version or 'missing'}" for name, version in results["versions"].items())
    return f"{where}, {backend}\n{versions}"


def _ratio(speed: Record | None) -> str:
    return f"{speed['median']:.2f}x ({speed['low']:.2f}-{speed['high']:.2f})" if speed else "not measured"


def _failure(record: Record) -> str:
    return textwrap.shorten(f"{record['status']}: {record['reason']}", 160, placeholder=" ...")


def _figures(record: Record) -> str:
    seconds = record["seconds"]["median"]
    time = f"{seconds * 1e3:9.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:9.1f} us"
    columns = [time, f"{_ratio(record['speed']):>20}", f"error {record['error']:6.2%}"]
    if "moved_bytes" in record:
        columns.append(f"{record['moved_bytes'] / seconds / 1e9:7.1f} GB/s")
    if "size_bytes" in record:
        columns.append(f"size {record['size_bytes'] / 2**20:,.1f} MiB")
    if "peak_bytes" in record:
        columns.append(f"peak {record['peak_bytes'] / 2**20:,.1f} MiB")
    if 2 * record.get("host_bound_rounds", 0) > len(record["samples"]):
        columns.append("the host set this time")
    return "  ".join(columns)


def case_title(suite: str, label: str) -> str:
    return f"\n{SUITES[suite].title}: {label}"


def case_lines(case: Record) -> str:
    lines = [] if case["status"] == "ok" else [_failure(case)]
    for record in case["contenders"]:
        lines.append(
            f"{record['name']:<29}{_figures(record) if record['status'] == 'ok' else _failure(record)}"
        )
        lines += [f"  warning: {warning}" for warning in record.get("warnings", ())]
    return textwrap.indent("\n".join(lines), "  ")


def summary(results: Record) -> str:
    """The targets for this kind of device, and what went wrong."""
    hardware, lines = results["hardware"], []
    for case in results["cases"]:
        for target in case["targets"]:
            if (target["hardware"] == "CPU") != (hardware["kind"] == "CPU"):
                continue
            line = f"{case['suite']}, {case['case']}: {target['contender']} against {target['against']}: "
            line += f"{_ratio(target['measured'])}; {target['hardware']} target {target['ratio']:.2f}x"
            if target["measured"] and (hardware["kind"] == "CPU" or target["hardware"] in hardware["name"]):
                line += ", met" if target["measured"]["median"] >= target["ratio"] else ", MISSED"
            lines.append(line)
    lines += [f"FAILED: {case['suite']}, {case['case']}" for case in results["cases"] if has_failed(case)]
    if not results["complete"]:
        lines.append(f"The run is incomplete: {results.get('stopped', 'it was killed')}.")
    return "\n".join(["", *lines])
