"""Parse formula text to a syntax tree with R's operator precedence.

Python's parser is not used, because it interprets `^`, `&` and names differently.
"""

import math
import re
from collections.abc import Iterable
from typing import NamedTuple

from cfstat.core.errors import FormulaError

MAX_CHARACTERS = 100_000
MAX_DEPTH = 40

COMPARISONS = ("==", "!=", "<", "<=", ">", ">=")
_BINARY_PRECEDENCE = {
    "|": 1,
    "&": 2,
    **dict.fromkeys(COMPARISONS, 4),
    **dict.fromkeys(("+", "-"), 5),
    **dict.fromkeys(("*", "/"), 6),
    **dict.fromkeys(("%in%", "%%", "%/%"), 7),
    ":": 8,
    **dict.fromkeys(("^", "**"), 10),
}
_PREFIX_PRECEDENCE = {"!": 3, "-": 9, "+": 9}
_OPERATOR_ALIASES = {"&&": "&", "||": "|", "and": "&", "or": "|", "not": "!"}
_BOOLEAN_LITERALS = ("TRUE", "FALSE", "True", "False")
_NAME_PATTERN = r"[^\W\d][\w.]*"
_TOKEN_PATTERN = re.compile(
    rf"""(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)
    |(?P<word>{_NAME_PATTERN})
    |(?P<name>`(?:[^`\\]|\\.)*`)
    |(?P<text>"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')
    |(?P<symbol>\*\*|[=!<>]=|&&|\|\||%in%|%/?%|\S)""",
    re.VERBOSE | re.DOTALL,
)
_HINTS = {
    "=": "Compare with ==.",
    "~": "A formula has one ~, and a condition is negated with !.",
    "%": "The remainder is %%, and membership is x %in% c(1, 2).",
    "[": "List values as c(1, 2), and put a name with brackets in backticks.",
    "in": "Write x %in% c(1, 2).",
    "if": "Write ifelse(condition, a, b).",
    ".": "Methods cannot be called. To subtract the mean, write center(x).",
    "$": "Write the column's name alone.",
    **dict.fromkeys("`'\"", "The quote is never closed."),
    **dict.fromkeys("“”‘’", "Use straight quotes."),
}


class Token(NamedTuple):
    """A lexical token; `start` is its character offset in the formula."""

    kind: str
    value: str
    start: int


class Node(NamedTuple):
    """A syntax tree node. A `sum` node has all its summands as `args` and their signs as `value`."""

    kind: str  # number, truth, text, name, dot, group, prefix, binary, sum, call, keyword or list
    value: str
    args: tuple[Node, ...]
    text: str  # source text with normalized whitespace
    depth: int


def quote_name(name: str) -> str:
    """Return the column `name` as a formula identifier, in backticks if necessary.

    Examples
    --------
    >>> quote_name("pain"), quote_name("pain score")
    ('pain', '`pain score`')
    """
    if re.fullmatch(_NAME_PATTERN, name) and name not in (*_OPERATOR_ALIASES, *_BOOLEAN_LITERALS, "auto"):
        return name
    return _wrap_in_quotes(name, "`")


def _wrap_in_quotes(text: str, quote_char: str) -> str:
    """Enclose `text` in `quote_char`, escaping backslashes and embedded quotes."""
    return quote_char + text.replace("\\", "\\\\").replace(quote_char, "\\" + quote_char) + quote_char


def truncate_text(text: str) -> str:
    """Truncate `text` to 120 characters for an error message."""
    return text if len(text) <= 120 else text[:117] + "..."


def create_node(kind: str, value: str = "", args: Iterable[Node] = ()) -> Node:
    """Create a node with its text and depth derived from `args`. Raise FormulaError if it exceeds MAX_DEPTH."""
    children = tuple(args)
    depth = 1 + max((child.depth for child in children), default=0)
    _check_depth(depth)
    return Node(kind, value, children, _format_node(kind, value, [child.text for child in children]), depth)


def _check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise FormulaError(f"The formula is nested to depth {depth}; expected at most {MAX_DEPTH}.")


def _format_node(kind: str, value: str, args: list[str]) -> str:
    """Return the normalized source text of a node whose children have the texts `args`."""
    match kind:
        case "name":
            return quote_name(value)
        case "text":
            return _wrap_in_quotes(value, '"')
        case "group":
            return f"({args[0]})"
        case "prefix":
            return value + args[0]
        case "binary":
            return (value if value in ":^" else f" {value} ").join(args)
        case "sum":
            return args[0] + "".join(f" {sign} {arg}" for sign, arg in zip(value[1:], args[1:]))
        case "call":
            return f"{value}({', '.join(args)})"
        case "list":
            return value[0] + ", ".join(args) + ", " * (value == "()" and len(args) == 1) + value[1]
        case "keyword":
            return f"{value}={args[0]}"
    return value


def strip_parentheses(tree: Node) -> Node:
    """Return `tree` without its enclosing parentheses."""
    while tree.kind == "group":
        tree = tree.args[0]
    return tree


def read_literal(tree: Node) -> str | int | float | bool | None:
    """Return the value of `tree` if it is a literal, and otherwise None."""
    tree = strip_parentheses(tree)
    if tree.kind == "prefix" and tree.value == "-" and isinstance(number := read_literal(tree.args[0]), int | float):
        return -number
    if tree.kind == "number":
        return int(tree.value) if tree.value.isdigit() and len(tree.value) < 20 else float(tree.value)
    if tree.kind == "truth":
        return tree.value.upper() == "TRUE"
    return tree.value if tree.kind == "text" else None


def read_literals(tree: Node) -> tuple[str | int | float | bool, ...] | None:
    """Return the values of `tree` if it is a literal list such as [1, 2], (1, 2) or c(1, 2), and otherwise None."""
    values = tuple(value for arg in tree.args if (value := read_literal(arg)) is not None)
    is_list = tree.kind == "list" or (tree.kind, tree.value) == ("call", "c")
    return values if is_list and len(values) == len(tree.args) else None


def require_text(text: object) -> None:
    """Raise FormulaError unless `text` is a string of at most MAX_CHARACTERS characters."""
    if not isinstance(text, str):
        raise FormulaError(f"A formula or rule must be a string, not {type(text).__name__}.")
    if len(text) > MAX_CHARACTERS:
        raise FormulaError(f"The formula has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}.")


def _tokenize_text(text: str) -> list[Token]:
    """Split `text` into tokens, followed by an "end" token."""
    require_text(text)
    tokens = []
    for match in _TOKEN_PATTERN.finditer(text):
        kind = str(match.lastgroup)
        value = match.group()
        if kind in ("name", "text"):
            value = re.sub(r"\\([\\`'\"])", r"\1", value[1:-1])
        elif value in _OPERATOR_ALIASES:
            kind = "symbol"
            value = _OPERATOR_ALIASES[value]
        tokens.append(Token(kind, value, match.start()))
        if kind == "symbol" and value in "`'\"":  # unterminated quote: the parser raises at this token
            break
    return [*tokens, Token("end", "", len(text))]


def split_sides(formula: str) -> tuple[str, str]:
    """Return the text before and after the top-level ~ in `formula`. Without a ~, the left side is empty."""
    require_text(formula)
    depth = 0
    for kind, value, start in _tokenize_text(formula) if "~" in formula else ():
        if kind == "symbol":
            depth += (value == "(") - (value == ")")
            if value == "~" and depth == 0:
                return formula[:start].strip(), formula[start + 1 :].strip()
    return "", formula.strip()


def parse_expression(text: str) -> Node:
    """Parse `text` as one expression. Raise FormulaError on a syntax error."""
    parser = _Parser(text)
    tree = parser.parse_expression(0, 0)
    if parser.next_token.kind != "end":
        raise parser.create_syntax_error()
    return tree


class _Parser:
    """A precedence-climbing parser over a stack of tokens."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.remaining_tokens = _tokenize_text(text)[::-1]

    @property
    def next_token(self) -> Token:
        return self.remaining_tokens[-1]

    @property
    def next_symbol(self) -> str:
        return self.next_token.value if self.next_token.kind == "symbol" else ""

    def accept_symbol(self, symbol: str) -> bool:
        """Consume the next token if it is `symbol`, and return whether it was consumed."""
        is_match = self.next_symbol == symbol
        if is_match:
            self.remaining_tokens.pop()
        return is_match

    def expect_closing_parenthesis(self) -> None:
        """Consume a closing parenthesis, or raise FormulaError."""
        if not self.accept_symbol(")"):
            raise self.create_syntax_error()

    def create_syntax_error(self) -> FormulaError:
        """Return a FormulaError that describes the next token as unexpected."""
        if not self.text.strip():
            return FormulaError("The formula or rule is empty.")
        display_text = repr(truncate_text(self.text))
        if self.next_token.kind == "end":
            return FormulaError(f"{display_text} ends unexpectedly: a term or a closing parenthesis is missing.")
        hint = _HINTS.get(
            self.next_token.value, "Join terms with +, and put a name with spaces or symbols in `backticks`."
        )
        location = f"{truncate_text(self.next_token.value)!r} (character {self.next_token.start + 1})"
        return FormulaError(f"{display_text} has a syntax error at {location}. {hint}")

    def parse_expression(self, min_precedence: int, depth: int) -> Node:
        """Parse the longest expression whose operators have precedence above `min_precedence`."""
        _check_depth(depth)
        left = self.parse_operand(depth + 1)
        while (precedence := _BINARY_PRECEDENCE.get(self.next_symbol, 0)) > min_precedence:
            if self.next_symbol in ("+", "-"):
                signs = "+"
                summands = [left]
                while self.next_symbol in ("+", "-"):
                    signs += self.remaining_tokens.pop().value
                    summands.append(self.parse_expression(precedence, depth + 1))
                left = create_node("sum", signs, summands)
                continue
            operator = self.remaining_tokens.pop().value
            if operator in COMPARISONS and left.kind == "binary" and left.value in COMPARISONS:
                raise FormulaError(f"{truncate_text(self.text)!r} chains comparisons. Write a < x & x < b.")
            is_right_associative = operator in ("^", "**")
            left = create_node(
                "binary", operator, [left, self.parse_expression(precedence - is_right_associative, depth + 1)]
            )
        return left

    def parse_operand(self, depth: int) -> Node:
        """Parse a prefix operation, group, list, call, name or literal at nesting level `depth`."""
        if self.next_symbol in _PREFIX_PRECEDENCE:
            operator = self.remaining_tokens.pop().value
            return create_node("prefix", operator, [self.parse_expression(_PREFIX_PRECEDENCE[operator], depth)])
        if self.accept_symbol("("):
            inner = self.parse_expression(0, depth)
            if self.accept_symbol(","):
                return self.parse_list("()", [inner], depth)
            self.expect_closing_parenthesis()
            return create_node("group", args=[inner])
        if self.accept_symbol("["):
            return self.parse_list("[]", [], depth)
        if self.accept_symbol("."):
            return create_node("dot", ".")
        if self.next_token.kind in ("symbol", "end"):
            raise self.create_syntax_error()
        kind, value, _ = self.remaining_tokens.pop()
        if kind == "number" and not math.isfinite(float(value)):
            raise FormulaError(f"The number {truncate_text(value)} is outside the range of float64.")
        if kind != "word":
            return create_node(kind, value)
        if self.accept_symbol("("):
            return self.parse_call(value, depth)
        return create_node("truth" if value in _BOOLEAN_LITERALS else "name", value)

    def parse_list(self, brackets: str, items: list[Node], depth: int) -> Node:
        """Parse the rest of a list delimited by `brackets`, appending its elements to `items`."""
        while not self.accept_symbol(brackets[1]):
            items.append(self.parse_option(depth))
            if not self.accept_symbol(",") and self.next_symbol != brackets[1]:
                raise self.create_syntax_error()
        return create_node("list", brackets, items)

    def parse_option(self, depth: int) -> Node:
        """Parse an argument, preserving its quote style in the node text as patsy's column names do."""
        start = self.next_token.start
        tree = self.parse_expression(0, depth)
        is_single_quoted = tree.kind == "text" and self.text[start] == "'"
        return tree._replace(text=_wrap_in_quotes(tree.value, "'")) if is_single_quoted else tree

    def parse_call(self, function: str, depth: int) -> Node:
        """Parse the argument list of `function`. Q("name") is parsed as a column name."""
        args: list[Node] = []
        while self.next_symbol != ")" and (not args or self.accept_symbol(",")):
            arg = self.parse_expression(0, depth) if function == "c" else self.parse_option(depth)
            if arg.kind == "name" and self.accept_symbol("="):
                arg = create_node("keyword", arg.text, [self.parse_option(depth)])
            args.append(arg)
        self.expect_closing_parenthesis()
        if function != "Q":
            return create_node("call", function, args)
        if len(args) != 1 or args[0].kind != "text":
            raise FormulaError(
                f"Invalid call {truncate_text(_format_node('call', function, [arg.text for arg in args]))}; "
                f"expected one "
                'quoted name, as in Q("pain score").'
            )
        return create_node("name", args[0].value)
