"""Custom gradient rules, which apply to every later generate_artifacts in this process."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from onnxgrad._arguments import wrong_type
from onnxgrad._core import Backward, Value
from onnxgrad.errors import UnknownNameError

Rule = Callable[[Backward], Value | Sequence[Value | None]]
_AnyRule = TypeVar("_AnyRule", bound=Rule)

_rules: dict[tuple[str, str], Rule] = {}


def gradient(domain: str, op_type: str) -> Callable[[_AnyRule], _AnyRule]:
    """Registers the decorated function as an operator's rule, in place of any earlier one.

    The rule returns the gradients of the node's inputs in order, with None where `n.needs(i)` is
    false. One Value alone is the first input's. The domain of standard operators is "".

        @onnxgrad.gradient("", "Round")
        def straight_through(n):
            return n.dy()
    """
    key = _key(domain, op_type)

    def register(rule: _AnyRule) -> _AnyRule:
        if not callable(rule):
            raise wrong_type("a gradient rule", "callable", rule)
        _rules[key] = rule
        return rule

    return register


def remove_gradient(domain: str, op_type: str) -> None:
    """Removes a custom rule, so that the built-in one, if any, applies again."""
    if _rules.pop(_key(domain, op_type), None) is None:
        raise UnknownNameError(f"no rule is registered for {op_type!r} of the domain {domain!r}")


@contextlib.contextmanager
def scoped_gradients() -> Iterator[None]:
    """Undoes, on leaving, each registration and removal made meanwhile."""
    before = registered_rules()
    try:
        yield
    finally:
        _rules.clear()
        _rules.update(before)


def registered_rules() -> dict[tuple[str, str], Rule]:
    """A copy of the custom rules, by domain and operator."""
    return dict(_rules)


def _key(domain: str, op_type: str) -> tuple[str, str]:
    for name, text in (("domain", domain), ("op_type", op_type)):
        if not isinstance(text, str):
            raise wrong_type(name, "a string", text)
    return "" if domain == "ai.onnx" else domain, op_type
