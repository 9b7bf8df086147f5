"""Completion for bash and zsh, from the commands' --help."""

import re
import shlex
from pathlib import Path

from helptext import Command, Option

# What to offer for a value, by the name that the help gives it. GUEST is not on this machine.
KINDS = {"FILE": "file", "PATH": "file", "HOST[:GUEST]": "file", "DIR": "folder",
         "[GUEST:]DIR": "folder", "IMAGE": "image", "COMMAND": "command", "SOURCE": "file",
         "SANDBOX": "sandbox"}
ZSH_ACTIONS = {"file": "_files", "folder": "_files -/", "image": "_mayfly_images",
               "sandbox": "_mayfly_sandboxes"}
HERE = Path(__file__).parent


def value_kind(option: Option, root: Command) -> str:
    if option.name == "--engine":
        return f"words {' '.join(engines(root))}"
    kind = KINDS.get(option.value or "", "text")
    return "text" if kind == "command" else kind


def engines(root: Command) -> list[str]:
    """The help of `run --engine` begins with them."""
    [text] = [option.text for command in root.walk() if command.words == ("run",)
              for option in command.options if option.name == "--engine"]
    return re.split(", | or ", text.partition(" (")[0])


def operand_kind(command: Command) -> str:
    operands = re.sub(r"\[--\w[^]]*]|--\w\S* \S+", "", command.usage)
    kinds = [KINDS[word] for word in re.findall("[A-Z]+", operands) if word in KINDS]
    return kinds[-1] if kinds else "text"


def names_before_command(command: Command) -> list[str]:
    """The kinds of the operands before the guest's command, whose options are not ours."""
    return [KINDS.get(word, "text") for word in re.findall(r"(?:^| )(NAME|SANDBOX) ", command.usage)
            if operand_kind(command) == "command"]


def bash(root: Command) -> str:
    cases = []
    for command in root.walk():
        options = {name: value_kind(option, root) if option.value else "flag"
                   for option in command.options for name in (option.short, option.name) if name}
        settings = {
            "actions": " ".join(child.words[-1] for child in command.children),
            "operand": "text" if command.children else operand_kind(command),
            "names": " ".join(names_before_command(command)),
        }
        pairs = " ".join(f"[{name}]={shlex.quote(kind)}"
                         for name, kind in {"--help": "flag", **options}.items())
        cases += [f"\t{shlex.quote(command.line)})",
                  "\t\t" + " ".join(f"{key}={shlex.quote(text)}" for key, text in settings.items()),
                  f"\t\toptions=({pairs})", "\t\t;;"]
    table = "\n".join(["_mayfly_describe() {", "\tcase $1 in", *cases, "\tesac", "}"])
    return f"{(HERE / 'completion.bash').read_text()}\n{table}\n"


def zsh_function(command: Command) -> str:
    return "_".join(("_mayfly", *command.words))


def zsh_text(text: str) -> str:
    return re.sub(r"([][:\\$`])", r"\\\1", text)


def zsh_action(kind: str) -> str:
    if kind.startswith("words "):
        return f"({kind.removeprefix('words ')})"
    return ZSH_ACTIONS.get(kind, " ")


def zsh_specs(command: Command, root: Command) -> list[str]:
    specs = []
    for option in command.options or [Option(None, "--help", None, "print the help")]:
        repeat = "*" if "repeatable" in option.text else ""
        value = f":{zsh_text(option.value)}:{zsh_action(value_kind(option, root))}" \
            if option.value else ""
        specs.append(f"{repeat}{option.name}{'=' * bool(value)}[{zsh_text(option.text)}]{value}")
        if option.short:
            specs.append(f"{repeat}{option.short}[{zsh_text(option.text)}]{value}")
    if command.children:
        listed = " ".join(f'{child.words[-1]}\\:"{zsh_text(child.summary)}"'
                          for child in command.children)
        return [*specs, f"1:command:(({listed}))", f"*:: :_mayfly_descend {zsh_function(command)}"]
    if operand_kind(command) == "command":
        names = [f":name:{ZSH_ACTIONS.get(kind, 'false')}"
                 for kind in names_before_command(command)]
        return [*specs, *names, "(-)*::command:false"]
    # An empty action would show its message, and so keep an option from being completed.
    return [*specs, f"*:argument:{ZSH_ACTIONS.get(operand_kind(command), 'false')}"]


def zsh(root: Command) -> str:
    functions = []
    for command in root.walk():
        name = zsh_function(command) + "_arguments"
        specs = "".join(f" \\\n\t\t{shlex.quote(spec)}" for spec in zsh_specs(command, root))
        functions.append(f"{name}() {{\n\t_arguments -S{specs}\n}}\n")
    return "\n".join([(HERE / "completion.zsh").read_text(), *functions, '_mayfly "$@"\n'])
