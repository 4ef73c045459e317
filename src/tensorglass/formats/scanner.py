"""The scanner that the recursive-descent parsers of HLO, `.tg` and pattern text are built on."""

import re
from collections.abc import Callable
from typing import TypeVar

from tensorglass.ir.errors import Error
from tensorglass.ir.locations import Location

T = TypeVar("T")

INTEGER = re.compile(r"-?[0-9]{1,30}(?![0-9])")
_NEXT_WORD = re.compile(r"[\w.%@-]{1,30}|.", re.DOTALL)
_UNFINISHED_LAST_LINE = re.compile(r"[^\n]{1,200}+(?<!})\Z")


class Scanner:
    """A position in a text, with methods that consume tokens and make located errors.

    There is no token stream: the parser says which string or pattern it wants next. Each method
    first skips the white space and comments that `blank` matches.
    """

    def __init__(self, text: str, file: str, blank: re.Pattern[str]) -> None:
        self.text = text
        self.file = file
        self.position = 0
        self._blank = blank.match
        self._counted_to = 0
        self._line = 1

    def skip(self) -> int:
        """Move to the next token, and return its position."""
        found = self._blank(self.text, self.position)
        assert found
        self.position = found.end()
        return self.position

    def at_end(self) -> bool:
        return self.skip() == len(self.text)

    def sees(self, token: str) -> bool:
        """Whether the token comes next. It is not consumed."""
        return self.text.startswith(token, self.skip())

    def accept(self, token: str) -> bool:
        """Consume the token if it comes next, and return whether it did."""
        if found := self.sees(token):
            self.position += len(token)
        return found

    def expect(self, token: str, purpose: str = "") -> None:
        """Consume a token that must come next. `purpose` follows it in the error."""
        if not self.accept(token):
            raise self.expected(f"'{token}' {purpose}".rstrip())

    def match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        """Consume what the pattern matches next, if it matches."""
        if found := pattern.match(self.text, self.skip()):
            self.position = found.end()
        return found

    def need(self, pattern: re.Pattern[str], what: str) -> re.Match[str]:
        """Consume a pattern that must match next. `what` names it in the error."""
        if found := self.match(pattern):
            return found
        raise self.expected(what)

    def integer(self) -> int:
        return int(self.need(INTEGER, "an integer")[0])

    def items(self, item: Callable[[], T], closing: str) -> tuple[T, ...]:
        """Parse a comma-separated list, up to and including its closing bracket."""
        found: list[T] = []
        while not self.accept(closing):
            found.append(item())
            if not self.accept(",") and not self.sees(closing):
                raise self.expected(f"',' or '{closing}'")
        return tuple(found)

    def location(self, position: int | None = None) -> Location:
        """The line and column of a position, by default that of the next token."""
        position = self.skip() if position is None else position
        # Counting on from the last request keeps a whole file linear.
        self._line += self.text.count("\n", self._counted_to, position)
        self._line -= self.text.count("\n", position, self._counted_to)
        self._counted_to = position
        return Location(self.file, self._line, position - self.text.rfind("\n", 0, position), self.text)

    def error(self, cause: str, position: int | None = None) -> Error:
        """A syntax error at a position. On an unfinished last line, it suggests that the text is truncated."""
        if position is None:
            position = self.skip()
        if _UNFINISHED_LAST_LINE.match(self.text, position):
            cause += "; the text ends here, so is it truncated?"
        return Error(cause, self.location(position))

    def expected(self, what: str) -> Error:
        """The error for a next token that is not `what`."""
        if found := _NEXT_WORD.match(self.text, self.skip()):
            return self.error(f"expected {what}, but found '{found[0]}'")
        return self.truncated(what)

    def truncated(self, what: str) -> Error:
        """The error for a text that ends before `what`."""
        return self.error(f"the text ends here, before {what}; is it truncated?", len(self.text.rstrip()))
