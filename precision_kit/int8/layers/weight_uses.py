"""Predicts what a module's forward pass does with weights, by reading its source.

The prediction decides what `convert_to_int8` converts by default, and in which modules `operand.py` looks at
what really happens. It never decides what a file holds.
"""

import ast
import collections
import dis
import enum
import functools
import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from torch import nn

from precision_kit.int8.layers.weight_view import METADATA


class Use(enum.Flag):
    """The things that are done with an attribute."""

    NONE = 0
    LINEAR = enum.auto()  # `F.linear(x, w)`
    MATMUL = enum.auto()  # `x @ w.T` or `w @ x`, which sum over its last dimension too.
    TRANSPOSED_MATMUL = enum.auto()  # `x @ w`, which sums over its first.
    ATTRIBUTE = enum.auto()  # Some other attribute of it is read.
    CALL = enum.auto()
    OTHER = enum.auto()  # It goes where it cannot be followed.


_TRANSPOSES = ("T", "mT", "t", "transpose")
_SAME_ROWS = ("chunk", "split", "contiguous", "to", "type", "type_as", "half", "bfloat16")
_ONLY_LOOK = ("isinstance", "hasattr", "to", "type_as", "len")
_MAX_CALL_DEPTH = 3
ANY_WEIGHT = "*.weight"  # The path of each weight that is not a child's, as in `self.blocks[0].fc.weight`.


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


def _names_a_weight(code: CodeType) -> bool:
    return "weight" in code.co_names or any(_names_a_weight(c) for c in code.co_consts if inspect.iscode(c))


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
        if members and isinstance(members[0], property) and not name.endswith("weight"):
            self.other_weights(members[0].fget, children=True)
        if not members or not inspect.isfunction(members[0]):
            return False
        for function in map(inspect.unwrap, members) if name not in self.seen else ():
            self.seen.add(name)
            if not inspect.isfunction(function) or function.__module__ == nn.Module.__module__:
                break
            self.other_weights(function, children=False)
            self.helpers(function, 1)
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

    def helpers(self, function: Any, depth: int) -> None:
        """Trace the weights that are read by the functions that this one names, as `f` or as `owner.f`."""
        names = function.__code__.co_names
        found = [function.__globals__.get(name) for name in names]
        found += [vars(x).get(name) for x in found if isinstance(x, (type, ModuleType)) for name in names]
        for helper in (inspect.unwrap(x) for x in found if isinstance(x, (FunctionType, staticmethod))):
            if inspect.isfunction(helper) and (helper, depth) not in self.seen:
                self.seen.add((helper, depth))
                self.other_weights(helper, children=True)
                if depth < _MAX_CALL_DEPTH and not str(helper.__module__).startswith("torch."):
                    self.helpers(helper, depth + 1)

    def other_weights(self, function: Any, children: bool) -> None:
        """Trace the weights that a function reads in other ways than as `self.child.weight`, or also so."""
        if not inspect.isfunction(function) or not _names_a_weight(inspect.unwrap(function).__code__):
            return
        if (source := _source(inspect.unwrap(function))) is None:
            self.uses[ANY_WEIGHT] |= Use.OTHER
            return
        for node in source.parents:
            read = isinstance(node, ast.Attribute) and node.attr == "weight"
            if read and (children or not re.fullmatch(r"self(\.\w+)?\.weight", ast.unparse(node))):
                self.follow(source, node, _Value(ANY_WEIGHT))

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
            case ast.Call() if node is parent.func:
                self.uses[value.path] |= Use.CALL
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
            self.uses[value.path] |= Use.CALL if node.attr == "forward" else Use.ATTRIBUTE
            if result is parent and node.attr != "forward":
                self.uses[f"{value.path}.{node.attr}"] |= Use.CALL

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
def _uses(cls: type, method: str = "forward") -> Mapping[str, Use]:
    tracer = _Tracer(cls)
    tracer.method(method)
    return dict(tracer.uses)


def uses_of(module: nn.Module, path: str) -> Use:
    """What the module's float forward pass does with `self.<path>`, where `path` is "x" or "x.weight"."""
    cls: Any = type(module)
    return _uses(cls.float_class if "int8_config" in vars(module) else cls).get(path, Use.NONE)


def calls_method_with_weights(parent: nn.Module, name: str, child: nn.Module) -> bool:
    """Whether the parent's forward pass calls another method of this child's, which uses a weight."""
    outer: Any = type(parent)
    inner: Any = type(child)
    methods = (path.removeprefix(name + ".") for path in _uses(outer) if path.startswith(name + "."))
    return any(path.endswith("weight") for method in methods for path in _uses(inner, method))


def bypassed_children(modules: Iterable[nn.Module]) -> Iterator[tuple[nn.Module, Use]]:
    """Each child whose parent computes with its weight and never calls it, and what the parent does."""
    for parent in modules:
        for name, child in parent.named_children():
            if (uses := uses_of(parent, name + ".weight")) and not uses_of(parent, name) & (
                Use.CALL | Use.OTHER
            ):
                yield child, uses
