"""Reads the --help of every mayfly command. vmm/base/options.h describes the layout."""

import re
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass, field

OPTIONS = "Options, with their defaults"
LISTS = ("Commands", "Actions")
OPTION = re.compile(r"(?:(-\w), )?(--[a-z][a-z-]*)(?: (\S+))?")

Row = tuple[str, str]


@dataclass
class Option:
    short: str | None
    name: str
    value: str | None
    text: str


@dataclass
class Command:
    words: tuple[str, ...]  # after "mayfly"
    summary: str
    usage: str = ""  # after those words
    paragraphs: list[str] = field(default_factory=list)
    options: list[Option] = field(default_factory=list)
    sections: dict[str, list[Row]] = field(default_factory=dict)  # all but options and examples
    examples: list[str] = field(default_factory=list)
    children: list["Command"] = field(default_factory=list)

    @property
    def line(self) -> str:
        return " ".join(("mayfly", *self.words))

    def walk(self) -> Iterator["Command"]:
        yield self
        for child in self.children:
            yield from child.walk()


def ask(program: str, *words: str) -> str:
    return subprocess.run([program, *words], stdin=subprocess.DEVNULL, stdout=subprocess.PIPE,
                          encoding="utf-8", check=True).stdout


def split_row(line: str) -> Row:
    term, _, text = line.partition("  ")
    if not text.strip():
        raise ValueError(f"a row lacks its text: {line}")
    return term, text.strip()


def read_option(line: str) -> Option:
    term, text = split_row(line)
    match = OPTION.fullmatch(term)
    if not match:
        raise ValueError(f"not an option: {term}")
    return Option(match[1], match[2], match[3], text)


def parse(command: Command, text: str) -> None:
    usage, *blocks = text.rstrip("\n").split("\n\n")
    start = f"Usage: {command.line} "
    if not usage.startswith(start) or "\n" in usage:
        raise ValueError(f"it must begin with one line of '{start}...'")
    command.usage = usage.removeprefix(start)
    for block in blocks:
        title, *lines = block.split("\n")
        if not (title.endswith(":") and lines and all(line.startswith("  ") for line in lines)):
            command.paragraphs.append(block)
            continue
        title, lines = title[:-1], [line[2:] for line in lines]
        if title == "Examples":
            command.examples = lines
        elif title == OPTIONS:
            command.options = [read_option(line) for line in lines]
        else:
            command.sections[title] = [split_row(line) for line in lines]
    if not command.paragraphs or not command.examples:
        raise ValueError("it needs a description and examples")


def read(program: str, words: tuple[str, ...] = (),
         summary: str = "run untrusted code in a throwaway microVM") -> Command:
    """A command, with all those below it."""
    command = Command(words, summary)
    try:
        parse(command, ask(program, *words, "--help"))
    except ValueError as error:
        raise SystemExit(f"cannot read '{command.line} --help': {error}") from error
    command.children = [read(program, (*words, name), text)
                        for title in LISTS for name, text in command.sections.get(title, [])]
    return command
