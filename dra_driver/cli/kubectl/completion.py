"""`kubectl_complete-gpu`, which kubectl's own shell completion asks about `kubectl gpu`."""

import sys

from click.shell_completion import ShellComplete

from dra_driver.cli.kubectl.main import NAME, gpu

# Cobra's directives to the shell.
_FILES = ":0"
_NO_FILES = ":4"


def main() -> None:
    *words, begun = sys.argv[1:] or [""]
    items = ShellComplete(gpu, {}, NAME, "").get_completions(words, begun)
    for item in items:
        if item.type == "plain":
            print(f"{item.value}\t{item.help}" if item.help else item.value)
    print(_FILES if any(item.type != "plain" for item in items) else _NO_FILES)
