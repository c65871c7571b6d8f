"""Parsing MIOpenDriver's arguments, from a command line or from an application's log."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from halfmax.core.formats import BFLOAT16, FLOAT16, FLOAT32, Format

FORMATS = {"softmax": FLOAT32, "softmaxfp16": FLOAT16, "softmaxbfp16": BFLOAT16}

_LOGGED = re.compile(r"MIOpenDriver(?:\.exe)?\"?\s+(softmax.*)")


@dataclass(frozen=True)
class Command:
    """The fields are MIOpenDriver's long flags."""

    stored: Format
    forw: int = 0
    batchsize: int = 100
    in_channels: int = 3
    in_h: int = 32
    in_w: int = 32
    alpha: float = 1.0
    beta: float = 0.0
    algorithm: int = 1
    mode: int = 1
    iter: int = 10
    verify: int = 1
    time: int = 0
    wall: int = 0
    layout: str = "NCHW"

    @property
    def shape(self) -> tuple[int, int, int]:
        """The data in memory order, with the reduced axes as the middle one."""
        pixels = self.in_h * self.in_w
        if self.mode == 0:
            return self.batchsize, self.in_channels * pixels, 1
        if self.layout == "NHWC":
            return self.batchsize * pixels, self.in_channels, 1
        return self.batchsize, self.in_channels, pixels


class Flag(NamedTuple):
    short: str
    name: str
    convert: Callable[[str], Any]
    is_valid: Callable[[Any], bool]
    meaning: str


def _size(short: str, name: str) -> Flag:
    return Flag(short, name, int, lambda value: value > 0, "a positive integer")


def _factor(short: str, name: str) -> Flag:
    return Flag(short, name, float, math.isfinite, "a finite number")


def _choice(short: str, name: str, *meanings: str) -> Flag:
    listed = ", ".join(f"{number} ({meaning})" for number, meaning in enumerate(meanings))
    return Flag(short, name, int, lambda value: 0 <= value < len(meanings), listed)


FLAGS = (
    _choice("-F", "forw", "both directions", "forward", "backward"),
    _size("-n", "batchsize"),
    _size("-c", "in_channels"),
    _size("-H", "in_h"),
    _size("-W", "in_w"),
    _factor("-A", "alpha"),
    _factor("-B", "beta"),
    _choice("-a", "algorithm", "fast", "accurate", "log"),
    _choice("-m", "mode", "over C, H and W", "over C"),
    Flag("-i", "iter", int, lambda value: 0 < value <= 10**7, "an integer from 1 to 10,000,000"),
    _choice("-V", "verify", "off", "on"),
    _choice("-t", "time", "off", "on"),
    _choice("-w", "wall", "off", "on"),
    Flag("-L", "layout", str, lambda value: value in ("NCHW", "NHWC"), "NCHW or NHWC"),
)
_BY_WORD = {word: flag for flag in FLAGS for word in (flag.short, f"--{flag.name}")}


def parse(words: Sequence[str]) -> Command:
    if not words or words[0] not in FORMATS:
        found = repr(words[0]) if words else "missing"
        raise ValueError(f"the first word is {found}; accepted: {', '.join(FORMATS)}")
    return Command(FORMATS[words[0]], **parse_flags(words[1:]))


def parse_flags(words: Sequence[str]) -> dict[str, Any]:
    values, remaining = {}, iter(words)
    for word in remaining:
        if word not in _BY_WORD:
            raise ValueError(f"{word!r} is not a flag; accepted: {' '.join(flag.short for flag in FLAGS)}")
        flag, text = _BY_WORD[word], next(remaining, None)
        try:
            value = flag.convert(text or "")
        except ValueError:
            value = None
        if value is None or not flag.is_valid(value):
            raise ValueError(
                f"{word} is {'missing its value' if text is None else repr(text)}; accepted: {flag.meaning}"
            )
        values[flag.name] = value
    return values


def read_log(path: Path) -> dict[Command, str]:
    """Each distinct softmax call in a log, with its words. Other lines are passed over."""
    calls: dict[Command, str] = {}
    with path.open(encoding="utf-8", errors="replace") as log:
        for number, line in enumerate(log, 1):
            if logged := _LOGGED.search(line):
                words = logged[1].split()
                try:
                    calls.setdefault(parse(words), " ".join(words))
                except ValueError as error:
                    raise ValueError(f"{path}, line {number}: {error}") from None
    if not calls:
        raise ValueError(
            f"{path} has no 'MIOpenDriver softmax' line; it must be UTF-8 text, logged with MIOPEN_ENABLE_LOGGING_CMD=1"
        )
    return calls
