"""Predicts what a module's forward pass does with weights, by reading its source.

The prediction decides only what `convert_to_int8` converts by default. `operand.py` sees what really happens.
"""

import ast
import collections
import dis
import enum
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import nn

from precision_kit.int8.weight_view import METADATA


class Use(enum.Flag):
    """The things that are done with an attribute."""

    NONE = 0
    LINEAR = enum.auto()  # `F.linear(x, w)`
    MATMUL = enum.auto()  # `x @ w.T` or `w @ x`, which sum over its last dimension too.
    TRANSPOSED_MATMUL = enum.auto()  # `x @ w`, which sums over its first.
    ATTRIBUTE = enum.auto()  # Some other attribute of it is read.
    OTHER = enum.auto()  # It is called, or goes where it cannot be followed.


_TRANSPOSES = ("T", "mT", "t", "transpose")
_SAME_ROWS = ("chunk", "split", "contiguous", "to", "type", "type_as", "half", "bfloat16")
_ONLY_LOOK = ("isinstance", "hasattr", "to", "type_as", "len")
_MAX_CALL_DEPTH = 3


class _Source(NamedTuple):
    function: Any
    arguments: list[str]
    parents: dict[ast.AST, ast.AST]
    reads: Mapping[str, list[ast.Name]]  # Of each variable.


@functools.cache
def _source(function: Callable[..., Any]) -> _Source | None:
    try:
        text = inspect.getsource(function)
        tree = ast.parse("if True:\n" + text if text[0].isspace() else text)
    except (OSError, SyntaxError, TypeError):
        return None
    reads, parents = collections.defaultdict(list), dict[ast.AST, ast.AST]()
    for node in ast.walk(tree):
        parents |= dict.fromkeys(ast.iter_child_nodes(node), node)
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
            reads[node.id].append(node)
    return _Source(function, list(inspect.signature(function).parameters), parents, reads)


def _product(*, left: bool, transposed: bool) -> Use:
    return Use.MATMUL if left != transposed else Use.TRANSPOSED_MATMUL


def _is_split(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and ast.unparse(node.func).endswith((".chunk", ".split"))


class _Value(NamedTuple):
    """What an expression holds: `self.<path>`, some of its rows, or the transpose of either."""

    path: str
    transposed: bool = False
    depth: int = 0  # How many functions it has been passed through.


class _Tracer:
    """Follows the attributes of `self` through one class's methods, to what consumes them."""

    def __init__(self, cls: type) -> None:
        self.cls = cls
        self.uses: dict[str, Use] = collections.defaultdict(lambda: Use.NONE)
        self.seen: set[object] = set()

    def method(self, name: str) -> bool:
        """Trace the method `name`, and those that it overrides and calls. False if there is none."""
        members = [vars(base)[name] for base in self.cls.__mro__ if name in vars(base)]
        if not members or not inspect.isfunction(members[0]):
            return False
        for function in map(inspect.unwrap, members) if name not in self.seen else ():
            self.seen.add(name)
            if not inspect.isfunction(function) or function.__module__ == nn.Module.__module__:
                break
            if (source := _source(function)) is None:
                self.guess(function)
            elif source.arguments:
                for node in source.reads.get(source.arguments[0], ()):
                    parent = source.parents[node]
                    if isinstance(parent, ast.Attribute) and not self.method(parent.attr):
                        self.follow(source, parent, _Value(parent.attr))
            if name not in function.__code__.co_names:
                break
        return True

    def guess(self, function: Any) -> None:
        """Code from a prompt has no source. If it has a product, assume that its weights go there."""
        names = function.__code__.co_names
        multiplies = "matmul" in names or any(step.argrepr == "@" for step in dis.get_instructions(function))
        for name in names:
            if not self.method(name) and "weight" in name:
                self.uses[name] |= (
                    Use.LINEAR if "linear" in names else Use.MATMUL if multiplies else Use.OTHER
                )

    def variable(self, source: _Source, name: str, value: _Value) -> None:
        if (key := (source.function, name, value)) not in self.seen:
            self.seen.add(key)
            for node in source.reads.get(name, ()):
                self.follow(source, node, value)

    def follow(self, source: _Source, node: ast.AST, value: _Value) -> None:
        match parent := source.parents[node]:
            case ast.Attribute():
                self.attribute(source, parent, value)
            case ast.Compare() | ast.If():
                pass
            case ast.IfExp() | ast.Subscript(slice=ast.Slice()):
                self.follow(source, parent, value)
            case ast.BinOp(op=ast.MatMult()):
                self.uses[value.path] |= _product(left=node is parent.left, transposed=value.transposed)
            case ast.Assign(targets=[ast.Name(id=name)]) if node is parent.value:
                self.variable(source, name, value)
            case ast.Assign(targets=[ast.Tuple(elts=targets)]) if isinstance(node, ast.Call):  # Its chunks.
                for target in targets:
                    self.variable(source, ast.unparse(target), value)
            case ast.For(target=target) | ast.comprehension(target=target) if _is_split(node):
                self.variable(source, ast.unparse(target), value)
            case ast.Call() if node in parent.args:
                self.argument(source, parent, parent.args.index(node), value)
            case ast.keyword(arg=str(keyword)) if isinstance(call := source.parents[parent], ast.Call):
                self.argument(source, call, keyword, value)
            case _:
                self.uses[value.path] |= Use.OTHER

    def attribute(self, source: _Source, node: ast.Attribute, value: _Value) -> None:
        parent = source.parents[node]
        result = parent if isinstance(parent, ast.Call) and parent.func is node else node
        if node.attr == "weight" and "." not in value.path:
            self.follow(source, node, value._replace(path=value.path + ".weight"))
        elif node.attr in _TRANSPOSES:
            self.follow(source, result, value._replace(transposed=not value.transposed))
        elif node.attr in _SAME_ROWS and "float32" not in ast.unparse(
            result
        ):  # That cast asks for precision.
            self.follow(source, result, value)
        elif node.attr not in METADATA:
            self.uses[value.path] |= Use.OTHER if node.attr == "forward" else Use.ATTRIBUTE

    def argument(self, source: _Source, call: ast.Call, place: int | str, value: _Value) -> None:
        name = ast.unparse(call.func)
        owner, _, last = name.rpartition(".")
        if last == "linear" and owner != "self" and place in (1, "weight"):
            self.uses[value.path] |= Use.TRANSPOSED_MATMUL if value.transposed else Use.LINEAR
        elif last in ("matmul", "mm", "addmm"):
            self.uses[value.path] |= _product(left=place == len(call.args) - 2, transposed=value.transposed)
        elif last not in _ONLY_LOOK:
            callee = (
                getattr(self.cls, last, None) if owner == "self" else source.function.__globals__.get(name)
            )
            inner = _source(inspect.unwrap(callee)) if inspect.isfunction(callee) else None
            if inner and isinstance(place, int):
                bound = owner == "self" and inner.arguments[:1] == ["self"]
                place = "".join(inner.arguments[place + bound :][:1])
            if inner and place in inner.arguments and value.depth < _MAX_CALL_DEPTH:
                self.variable(inner, str(place), value._replace(depth=value.depth + 1))
            else:
                self.uses[value.path] |= Use.OTHER


@functools.cache
def _uses(cls: type) -> Mapping[str, Use]:
    tracer = _Tracer(cls)
    tracer.method("forward")
    return dict(tracer.uses)


def uses_of(module: nn.Module, path: str) -> Use:
    """What the module's float forward pass does with `self.<path>`, where `path` is "x" or "x.weight"."""
    float_class: Any = getattr(type(module), "_float_class", type(module))
    return _uses(float_class).get(path, Use.NONE)


def bypassed_children(modules: Iterable[nn.Module]) -> Iterator[tuple[nn.Module, Use]]:
    """Each child whose parent computes with its weight and never calls it, and what the parent does."""
    for parent in modules:
        for name, child in parent.named_children():
            if (uses := uses_of(parent, name + ".weight")) and Use.OTHER not in uses_of(parent, name):
                yield child, uses
