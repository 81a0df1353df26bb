"""Takes the commands that install packages out of a shell script, and changes nothing else.

An old notebook's first act is often to replace the TensorFlow that is running it.
"""

import os
import re
import shlex
from collections.abc import Iterator

from tpu_trainer.common.log import logger

_WORD = r"""(?:\\.|'[^']*'|"(?:\\.|[^"\\])*"|`[^`]*`|\$\((?:[^()]|\([^()]*\))*\)
    |<<<|[<>]&|&>|(?!<<)[^\s;&|()])+"""
_TOKEN = re.compile(
    rf"\\\n|\#[^\n]*|(?P<heredoc><<(?!<)-?[ \t]*(?P<delimiter>{_WORD}))|(?P<word>{_WORD})"
    r"|\(\([^\n]*?\)\)|(?P<separator>[\n;&|()])",
    re.VERBOSE | re.DOTALL,
)
_KEYWORDS = {"!", "{", "do", "elif", "else", "if", "then", "time", "until", "while"}
_ASSIGNMENT = re.compile(r"\w+=.*", re.DOTALL)
_INSTALLER = re.compile(r"(-m)?pip[\d.]*|conda|(micro)?mamba|apt(-get)?")
_ACTIONS = {"install", "uninstall", "update", "upgrade"}
# They run the command that follows them.
_WRAPPER = re.compile(r"sudo|env|exec|command|nohup|timeout|xargs|uv|python[\d.]*|\$.*")


def without_installs(script: str) -> str:
    """Each becomes `:`, which succeeds, so that the rest of a `&&` chain runs."""
    pieces, position = [], 0
    for words in _simple_commands(script):
        for start, end, replacement in _edits(words):
            pieces += [script[position:start], replacement]
            position = end
    return "".join([*pieces, script[position:]])


def _simple_commands(script: str) -> Iterator[list[re.Match[str]]]:
    """The words of each. Comments and the text of heredocs are passed over."""
    words: list[re.Match[str]] = []
    delimiters, position = [], 0
    while token := _TOKEN.search(script, position):
        position = token.end()
        if token["heredoc"]:
            tabs = r"\t*" if token[0].startswith("<<-") else ""
            delimiters.append(tabs + re.escape(_unquoted(token["delimiter"])))
        elif token["word"] and (words or token[0] not in _KEYWORDS):
            words.append(token)
        elif token["separator"]:
            yield words
            words = []
        while token[0] == "\n" and delimiters:
            last = re.compile(f"^{delimiters.pop(0)}$", re.MULTILINE).search(script, position)
            position = last.end() if last else len(script)
    yield words


def _edits(words: list[re.Match[str]]) -> Iterator[tuple[int, int, str]]:
    texts = [_unquoted(each[0]) for each in words if not _ASSIGNMENT.fullmatch(each[0])]
    names = [os.path.basename(each) for each in texts]
    if _installs(names):
        command = " ".join(each[0] for each in words)
        logger.warning("Skipping the notebook's `%s`: install what it needs yourself.", command)
        yield from ((*each.span(), ":" if each is words[0] else "") for each in words)
        return
    runs_a_string = names and (names[0] in ("bash", "sh") or _WRAPPER.fullmatch(names[0]))
    for before, word in zip([None, *words], words, strict=False):
        if runs_a_string and before and before[0] == "-c" and {"bash", "sh"} & set(names):
            inner = _unquoted(word[0])
            if (changed := without_installs(inner)) != inner:
                quote = word[0][0]  # Kept, since it decides which shell expands the variables.
                is_plain = word[0] == f"{quote}{inner}{quote}"
                yield *word.span(), f"{quote}{changed}{quote}" if is_plain else shlex.quote(changed)
        elif substitution := re.fullmatch(r'(?s)(?:\w+=)?"?\$\((.*)\)"?', word[0]):
            start, end = (word.start() + each for each in substitution.span(1))
            yield start, end, without_installs(substitution[1])


def _installs(names: list[str]) -> bool:
    candidates = names if names and _WRAPPER.fullmatch(names[0]) else names[:1]
    return any(map(_INSTALLER.fullmatch, candidates)) and not _ACTIONS.isdisjoint(names)


def _unquoted(word: str) -> str:
    try:
        return " ".join(shlex.split(word))
    except ValueError:  # An open quote, which bash will report.
        return word
