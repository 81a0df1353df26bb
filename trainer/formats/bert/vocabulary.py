"""`vocab.txt` and `--do_lower_case`, from the files of Hugging Face's tokenizer."""

import dataclasses
import pathlib
from collections.abc import Mapping
from typing import Any

from tpu_trainer.common.errors import UsageError
from tpu_trainer.common.hugging_face import ModelFiles
from tpu_trainer.common.log import logger, some_of

# Google's scripts spell these out.
_SPECIAL_TOKENS = ("[CLS]", "[SEP]", "[UNK]")
_BERT_TOKENIZERS = ("BertTokenizer", "BertTokenizerFast")
# What `tokenizer_config.json` calls each setting of the normalizer in `tokenizer.json`.
_NORMALIZER_SETTINGS = {
    "lowercase": "do_lower_case",
    "strip_accents": "strip_accents",
    "handle_chinese_chars": "tokenize_chinese_chars",
}


@dataclasses.dataclass(frozen=True)
class Vocabulary:
    tokens: list[str]  # In the order of their ids.
    do_lower_case: bool

    def text(self) -> str:
        return "".join(f"{token}\n" for token in self.tokens)


def read(files: ModelFiles, vocab_size: int) -> Vocabulary:
    """Refuses a tokenizer that splits text in another way than Google's does."""
    tokenizer = files.read_json("tokenizer.json", required=False)
    given = files.read_json("tokenizer_config.json", required=False)
    try:
        _check_is_wordpiece(files, tokenizer, given)
        tokens = _tokens_of(tokenizer["model"]["vocab"]) if tokenizer else _read_lines(files)
        normalizer = tokenizer.get("normalizer") or {}
        settings = {name: normalizer.get(key) for key, name in _NORMALIZER_SETTINGS.items()} | given
        added = [
            *tokenizer.get("added_tokens", ()),
            *given.get("added_tokens_decoder", {}).values(),
        ]
        unlisted = sorted({each["content"] for each in added} - set(tokens))
    except (AttributeError, KeyError, TypeError, UnicodeError) as error:
        raise UsageError(
            f"The tokenizer of {files.source} cannot be read ({error!r}). Download it again."
        ) from None
    _check_tokens(files.source, tokens, vocab_size)
    if unlisted:
        logger.warning(
            "Google's tokenizer has no added tokens, so it will split %s like any other text.",
            some_of(unlisted, 5),
        )
    do_lower_case = settings["do_lower_case"]
    if do_lower_case is None:
        do_lower_case = not any(token.isalpha() and _is_capitalised(token) for token in tokens)
        logger.warning(
            "%s does not say whether it is cased. Its vocabulary %s capitalised words.",
            files.source,
            "has no" if do_lower_case else "has",
        )
    _check_settings(files.source, settings, bool(do_lower_case))
    return Vocabulary(tokens, bool(do_lower_case))


def _check_is_wordpiece(
    files: ModelFiles, tokenizer: Mapping[str, Any], given: Mapping[str, Any]
) -> None:
    if tokenizer:
        model = tokenizer["model"]
        # The first such files did not name the model's type.
        kind = model.get("type", "WordPiece" if "max_input_chars_per_word" in model else "another")
        is_berts = kind == "WordPiece" and model.get("continuing_subword_prefix", "##") == "##"
    else:
        named = given.get("tokenizer_class") or files.read_json("config.json").get(
            "tokenizer_class"
        )
        kind = named or _BERT_TOKENIZERS[0]
        is_berts = kind in _BERT_TOKENIZERS
    if not is_berts:
        raise UsageError(
            f"Google's BERT has only its own WordPiece tokenizer, with ## before a word's later "
            f"pieces; that of {files.source} is {kind}. Choose another model."
        )


def _tokens_of(ids: Mapping[str, int]) -> list[str]:
    by_id = {number: token for token, number in ids.items()}
    # A token that was listed twice keeps only its second id, and the first still needs a line.
    return [by_id.get(number, f"[no token {number}]") for number in range(max([-1, *by_id]) + 1)]


def _read_lines(files: ModelFiles) -> list[str]:
    path = files.find("vocab.txt")
    if path is None:
        raise UsageError(
            f"A BERT model needs its tokenizer.json or vocab.txt; {files.source} has neither. Save "
            "the tokenizer beside the weights, with tokenizer.save_pretrained."
        )
    # Not `splitlines`: some vocabularies have Unicode's other line breaks as tokens.
    return pathlib.Path(path).read_text("utf-8").removesuffix("\n").split("\n")


def _is_capitalised(token: str) -> bool:
    return token.isascii() and token.istitle()


def _check_tokens(source: str, tokens: list[str], vocab_size: int) -> None:
    if missing := [token for token in _SPECIAL_TOKENS if token not in tokens]:
        raise UsageError(
            f"Google's BERT needs the tokens {', '.join(_SPECIAL_TOKENS)}; the vocabulary of "
            f"{source} lacks {', '.join(missing)}. Choose another model."
        )
    if broken := [token for token in tokens if "\n" in token]:
        raise UsageError(
            f"vocab.txt has one token a line, so none may hold a line break; {source} has "
            f"{broken[0]!r}. Choose another model."
        )
    if len(tokens) > vocab_size:
        raise UsageError(
            f"Every token needs an embedding; {source} has {len(tokens):,} tokens and a vocab_size "
            f"of {vocab_size:,}. Check that the tokenizer is this model's own."
        )


def _check_settings(source: str, settings: Mapping[str, Any], do_lower_case: bool) -> None:
    # Google's tokenizer strips accents exactly when it lowers the case.
    fixed = {
        "strip_accents": do_lower_case,
        "tokenize_chinese_chars": True,
        "do_basic_tokenize": True,
    }
    for key, value in fixed.items():
        if settings.get(key) not in (None, value):
            raise UsageError(
                f"With --do_lower_case={do_lower_case}, Google's tokenizer works as {key}={value} "
                f"does; {source} has {key}={settings[key]}, so some text would get other tokens. "
                "To accept that, change it in the tokenizer_config.json of a local copy."
            )
