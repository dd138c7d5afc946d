"""A model that says what it is told to: a tokenizer with the families' markers, and a reader."""

from dataclasses import dataclass
from itertools import pairwise

import tokenizers

from quant.inputs.tokenizer import Tokenizer, TokenizerFiles
from serve.engines.messages import Logprob, TextUpdate
from serve.tasks.chat.formats import PLAIN_JSON, THINKING_FORMATS, TOOL_FORMATS, Syntax
from serve.tasks.chat.request import Tool
from serve.tasks.reader import Reader
from serve.tasks.sampling import SamplingParameters

# As the families have them: Qwen's markers and Phi's are ordinary tokens.
SPECIAL = ["[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]", "<|python_tag|>"]
SPECIAL += ["<|tool_call|>"]
# Tokens that reach across the borders of a call.
WORDS = ["<tool_call>", "<think>", "</think>", '{"', '"}}', "}}]", "}\n</", '": {', "{}}", ".\n<"]

CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Rome"]}}, "required": ["city"]}
TOOLS = [Tool("weather", "Looks out", CITY), Tool("now"), Tool("now_utc")]
FORMATS = dict(
    zip(
        ["mistral", "mistral_args", "phi", "granite", "hermes", "llama", "plain"],
        [*TOOL_FORMATS, PLAIN_JSON],
        strict=True,
    )
)
THINKING = {each.name: each for each in THINKING_FORMATS}

# It knows tools and thinking, and opens the thinking itself if it is asked to think hard.
TEMPLATE = """\
{% if tools %}Tools: {{ tools | tojson }}|{% endif %}
{% for m in messages %}{{ m.role }}: \
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}\
{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}|\
{% endfor %}
{% if add_generation_prompt %}assistant: {% if reasoning_effort == "high" %}<think>\
{% elif enable_thinking is false %}<think></think>{% endif %}{% endif %}"""


def _definition():
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    made = tokenizers.Tokenizer(tokenizers.models.BPE({c: n for n, c in enumerate(alphabet)}, []))
    made.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.decoder = tokenizers.decoders.ByteLevel()
    made.add_special_tokens([*SPECIAL, "<|end|>"])
    made.add_tokens(WORDS)
    return made.to_str()


DEFINITION = _definition()


def make_tokenizer(template=None, tool_template=None):
    return Tokenizer(TokenizerFiles(DEFINITION, {}, template, tool_template=tool_template))


TOKENIZER = make_tokenizer()
END = TOKENIZER.token_id("<|end|>")
VOCAB_SIZE = END + 1 + len(WORDS)


def syntax(format="hermes", thinking=None, tools=TOOLS, **options):
    special = {marker: TOKENIZER.token_id(marker) for marker in SPECIAL}
    return Syntax(special, THINKING.get(thinking), format=FORMATS[format], tools=tools, **options)


def spelt(text):
    """Without any token of several characters."""
    return [token for character in text for token in TOKENIZER.encode(character)]


def deltas(tokens, syntax=None, cuts=(), **sampling):
    """What a reader makes of these tokens, if they come in updates that are cut at `cuts`."""
    reader, read = Reader(TOKENIZER, SamplingParameters(**sampling), syntax), []
    for start, end in pairwise([0, *sorted(set(cuts) & set(range(1, len(tokens)))), len(tokens)]):
        update = TextUpdate("", tokens[start:end], [Logprob(-n) for n in range(start, end)])
        if end == len(tokens):
            update.finish_reason = "stop" if tokens[-1] == END else "length"
        read.append(reader.read(update))
        if read[-1].finish_reason:
            return read, reader


@dataclass
class Answer:
    content: str = ""
    calls: tuple = ()
    reasoning: str = ""
    finish_reason: str = "stop"


def answer(text, syntax, cuts=(), ends=True, **sampling):
    tokens = (TOKENIZER.encode(text) if isinstance(text, str) else text) + [END] * ends
    whole, *rest = deltas(tokens, syntax, cuts, **sampling)[0]
    for delta in rest:
        whole.extend(delta)
    calls = tuple((call.name, call.text) for call in whole.calls)
    return Answer(whole.text, calls, whole.reasoning, whole.finish_reason)
