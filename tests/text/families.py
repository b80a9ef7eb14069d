"""Small tokenizers of each family."""

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "<|turn|>{{ message.role }} {{ message.content }}</s>{% endfor %}<|turn|>assistant"
)


def sentencepiece(legacy=True):
    """As Llama 2's: byte fallback, a space before the text, and a start token."""
    words = [SPACE, *"abcdefghijklmnopqrstuvwxyz<>|/.", SPACE + "o", SPACE + "ok"]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *words]
    merges = [(SPACE, "o"), (SPACE + "o", "k")]
    fast = Tokenizer(
        models.BPE(
            {piece: token for token, piece in enumerate(pieces)},
            merges,
            unk_token="<unk>",
            byte_fallback=True,
        )
    )
    if legacy:
        fast.normalizer = normalizers.Sequence(
            [normalizers.Prepend(SPACE), normalizers.Replace(" ", SPACE)]
        )
    else:
        fast.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    fast.decoder = decoders.Sequence(
        [
            decoders.Replace(SPACE, " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    fast.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=fast, bos_token="<s>", eos_token="</s>", unk_token="<unk>"
    )
    tokenizer.add_tokens([f"{SPACE}added{SPACE}"])
    tokenizer.add_tokens(["<|turn|>"], special_tokens=True)
    tokenizer.chat_template = TEMPLATE
    return tokenizer


def wordpiece():
    """As BERT's, whose decoding joins pieces and then tidies the spaces."""
    pieces = ["[UNK]", "it", "##s", "do", "n't", "s", ".", ",", "?", "ok"]
    fast = Tokenizer(models.WordPiece({piece: token for token, piece in enumerate(pieces)}))
    fast.pre_tokenizer, fast.decoder = (
        pre_tokenizers.Whitespace(),
        decoders.WordPiece(cleanup=False),
    )
    return PreTrainedTokenizerFast(tokenizer_object=fast, clean_up_tokenization_spaces=True)


class Opaque:
    """Hides all of a tokenizer but `encode` and `decode`, and counts the ids that it decodes."""

    def __init__(self, inner):
        self._inner, self.encode, self.decoded = inner, inner.encode, 0

    def decode(self, tokens):
        self.decoded += len(tokens)
        return self._inner.decode(tokens)

    def __len__(self):
        return len(self._inner)
