r"""Compiles RE2's regular expressions for Python's `re`.

The two read the same text differently: in RE2, `\d`, `\w`, `\s` and `\b` know only ASCII, `$` does
not match before a final newline, flags may change midway, and `{,2}` is plain text. So a pattern is
taken apart and written again in forms that leave no doubt. What RE2 refuses is refused.
"""

from __future__ import annotations

import re
import sys
import unicodedata
from functools import cache
from itertools import groupby

from onnx_aa.errors import InvalidArgumentError

_ANY = "(?s:.)"
_MOST_REPEATS = 1000
_PERL = {"d": "0-9", "s": r"\t\n\f\r ", "w": "0-9A-Za-z_"}
_POSIX = {
    "alnum": "0-9A-Za-z",
    "alpha": "A-Za-z",
    "ascii": r"\x00-\x7f",
    "blank": r"\t ",
    "cntrl": r"\x00-\x1f\x7f",
    "digit": "0-9",
    "graph": "!-~",
    "lower": "a-z",
    "print": " -~",
    "punct": r"!-/:-@\[-`{-~",
    "space": r"\t-\r ",
    "upper": "A-Z",
    "word": "0-9A-Za-z_",
    "xdigit": "0-9A-Fa-f",
}
_CONTROLS = {"a": "\a", "f": "\f", "n": "\n", "r": "\r", "t": "\t", "v": "\v"}
_ANCHORS = {"A": r"\A", "z": r"\Z", "b": r"(?a:\b)", "B": r"(?!(?a:\b))"}
_REPEAT = r"([*+?]|\{(0|[1-9][0-9]*)(?:,(0|[1-9][0-9]*)?)?\})\??"


def compile_re2(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(_Translator(pattern).translate())
    except (re.error, RecursionError) as error:
        reason = error.msg if isinstance(error, re.error) else "its groups nest too deeply"
        raise InvalidArgumentError(
            f"cannot use the pattern {pattern!r:.200}: {reason}. Rewrite that part in RE2's syntax."
        ) from error


class _Translator:
    def __init__(self, pattern: str) -> None:
        self._pattern, self._position = pattern, 0
        self._flags: set[str] = set()

    def translate(self) -> str:
        result = self._alternatives()
        if self._position < len(self._pattern):
            raise re.error('a ")" closes no group')
        return result

    def _take(self, expression: str) -> re.Match[str] | None:
        """Read on, if the pattern continues with this."""
        match = re.compile(expression, re.DOTALL).match(self._pattern, self._position)
        if match:
            self._position = match.end()
        return match

    def _alternatives(self) -> str:
        parts: list[str] = []
        while self._take(r"(?=[^)])"):
            if repeat := self._take(_REPEAT):
                if not parts or parts[-1] == "|" or self._take(_REPEAT):
                    raise re.error(f'"{repeat[1]}" must follow something, and no repeat follow it')
                if max(int(repeat[2] or 0), int(repeat[3] or 0)) > _MOST_REPEATS:
                    raise re.error(f'"{repeat[1]}" repeats more than {_MOST_REPEATS} times')
                parts[-1] = f"(?:{parts[-1]}){repeat[1]}"  # Greed does not change a full match.
            elif quoted := self._take(r"\\Q(.*?)(?:\\E|\Z)"):
                parts.extend(self._cased(re.escape(letter)) for letter in quoted[1])
            elif flags := self._take(r"\(\?([imsU]*)(?:-([imsU]+))?\)"):
                self._set_flags(flags)
            else:
                parts.append("|" if self._take(r"\|") else self._atom())
        return "".join(parts)

    def _atom(self) -> str:
        if self._take(r"\("):
            return self._group()
        if self._take(r"\["):
            return self._cased(self._bracket())
        if self._take(r"\."):
            return _ANY if "s" in self._flags else "."
        if self._take(r"\^"):
            return "(?m:^)" if "m" in self._flags else r"\A"
        if self._take(r"\$"):
            return "(?m:$)" if "m" in self._flags else r"\Z"
        if anchor := self._take(r"\\([AzbB])"):
            return _ANCHORS[anchor[1]]
        return self._cased(self._named_class() or re.escape(self._letter()))

    def _group(self) -> str:
        outer = self._flags
        if flags := self._take(r"\?([imsU]*)(?:-([imsU]+))?:"):
            self._set_flags(flags)
        elif not self._take(r"\?P?<\w+>") and (unknown := self._take(r"\?.?")):
            raise re.error(f'RE2 has no group like "({unknown[0]}", and no lookaround')
        inner = self._alternatives()
        if not self._take(r"\)"):
            raise re.error('a "(" is never closed')
        self._flags = outer
        return f"(?:{inner})"

    def _set_flags(self, flags: re.Match[str]) -> None:
        self._flags = (self._flags | set(flags[1])) - set(flags[2] or "")

    def _cased(self, expression: str) -> str:
        return f"(?i:{expression})" if "i" in self._flags else expression

    def _bracket(self) -> str:
        is_negated = self._take(r"\^")
        members: list[str] = []
        while not (members and self._take(r"\]")):
            if posix := self._take(r"\[:(\^?)(.*?):\]"):
                if posix[2] not in _POSIX:
                    raise re.error(f'there is no class "{posix[0]}"')
                members.append(f"[{posix[1]}{_POSIX[posix[2]]}]")
            elif named := self._named_class():
                members.append(named)
            else:
                low = self._letter()
                high = self._letter() if self._take(r"-(?!\])") else low
                members.append(f"[{re.escape(low)}-{re.escape(high)}]")
        return f"(?{'!' if is_negated else '='}{'|'.join(members)}){_ANY}"

    def _named_class(self) -> str | None:
        if perl := self._take(r"\\([dswDSW])"):
            return f"[{'^' * perl[1].isupper()}{_PERL[perl[1].lower()]}]"
        if unicode := self._take(r"\\([pP])(?:\{(\^?)([^}]*)\}|(.))"):
            is_negated = (unicode[1] == "P") != bool(unicode[2])
            return f"[{'^' * is_negated}{_unicode_ranges(unicode[4] or unicode[3])}]"
        return None

    def _letter(self) -> str:
        if plain := self._take(r"([^\\])|\\((?![0-9A-Za-z])[\x00-\x7f])"):
            return plain[1] or plain[2]
        if control := self._take(r"\\([afnrtv])"):
            return _CONTROLS[control[1]]
        if octal := self._take(r"\\(0[0-7]{0,2}|[1-7][0-7]{1,2})"):
            return chr(int(octal[1], 8))
        if hexadecimal := self._take(r"\\x(?:([0-9A-Fa-f]{2})|\{([0-9A-Fa-f]+)\})"):
            if (code := int(hexadecimal[1] or hexadecimal[2], 16)) > sys.maxunicode:
                raise re.error(f'"{hexadecimal[0]}" lies beyond Unicode')
            return chr(code)
        if self._take(r"\\C"):
            raise re.error(r'"\C" matches one byte, and onnx_aa matches whole characters')
        escape = self._take(r"\\.")
        raise re.error(f'RE2 has no escape "{escape[0]}"' if escape else "it ends too early")


def _unicode_ranges(name: str) -> str:
    if name == "Any":
        return r"\x00-\U0010ffff"
    ranges = "".join(text for category, text in _categories() if name in (category, category[0]))
    if not ranges:
        raise re.error(
            f'"{name}" is no general category such as L or Nd, and onnx_aa needs a script '
            r"written as ranges, like [\x{370}-\x{3ff}]"
        )
    return ranges


@cache
def _categories() -> list[tuple[str, str]]:
    """Each run of assigned code points with one general category, as a range."""
    runs, start = [], 0
    for category, run in groupby(map(unicodedata.category, map(chr, range(sys.maxunicode + 1)))):
        end = start + len(list(run))
        if category != "Cn":
            runs.append((category, rf"\U{start:08x}-\U{end - 1:08x}"))
        start = end
    return runs
