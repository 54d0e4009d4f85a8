"""A conversation with a model, which may call tools.

Args:
    text: The user's message.
    **options: Those of `reply`, for this turn only.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax

from sneppx_jax._core.display import brief
from sneppx_jax.lm import LanguageModel, PromptCache
from sneppx_jax.zoo.families import Json
from sneppx_jax.zoo.text import Continuation, can_chat, tokenizer_of
from sneppx_jax.zoo.tool_calls import response_template_for


class ToolCall(NamedTuple):
    """What the model asks for. It is the model's text, so check it before you act on it."""

    name: str
    arguments: Json


class Answer(NamedTuple):
    """`text` is all that the model wrote, without special tokens."""

    text: str
    tool_calls: list[ToolCall]


class Chat:
    """A conversation that keeps its KV cache, so each turn reads only what is new.

    Args:
        model: One with a chat template.
        system: The system message.
        tools: Functions with type hints and a docstring, or their JSON schemas. The chat never runs them.
        template_variables: For the chat template, such as `{"enable_thinking": False}`.
        response_template: Tells Transformers' `parse_response` how this model writes a call, if that is not known.
        **options: Those of `reply`, for every turn. Each turn folds its number into `key`.

    Attributes:
        messages: The conversation so far, in Transformers' form. You may edit it, store it or replace it.
    """

    def __init__(
        self,
        model: LanguageModel,
        *,
        system: str | None = None,
        tools: Sequence[Callable[..., object] | Json] = (),
        template_variables: Json | None = None,
        response_template: Json | None = None,
        **options: Any,
    ) -> None:
        self.model = model
        self.messages: list[Json] = [] if system is None else [{"role": "system", "content": system}]
        self.prompt_cache = PromptCache()
        self._tokenizer = tokenizer_of(model)
        if not can_chat(model, self._tokenizer):
            raise ValueError("this model has no chat template, so it can only continue a text; give it a prompt")
        self._variables = dict(template_variables or {})
        self._tools = list(tools)
        self._options = options
        self._response_template = response_template
        if self._tools:
            self._offer_tools()

    def __repr__(self) -> str:
        return f"<Chat of {len(self.messages)} messages with {brief(self.model)}>"

    def ask(self, text: str, **options: Any) -> Answer:
        """Add a user's message and the model's answer, and return that answer with its `text` and its `tool_calls`."""
        return self._answer(self.stream(text, **options))

    def stream(self, text: str, **options: Any) -> Iterator[str]:
        """Like `ask`, piece by piece. The turn joins `messages` once the last piece has been read."""
        if not text:
            raise ValueError("text must not be empty")
        return self._turn([{"role": "user", "content": text}], options)

    def give_results(self, results: Sequence[object], **options: Any) -> Answer:
        """Add the result of each of the latest answer's tool calls, as text or JSON, and the model's answer to them.

        Args:
            results: One for each tool call, in their order.
        """
        calls = self._latest_calls()
        if not calls or isinstance(results, str) or len(results) != len(calls):
            raise ValueError(f"results must be a list with one result for each of the {len(calls)} tool calls")
        texts = [result if isinstance(result, str) else json.dumps(result, ensure_ascii=False) for result in results]
        added = [{"role": "tool", "name": call.name, "content": text} for call, text in zip(calls, texts, strict=True)]
        return self._answer(self._turn(added, options))

    def _offer_tools(self) -> None:
        question = [{"role": "user", "content": "?"}]
        without_tools = self._tokenizer.encode_chat(question, **self._variables)
        self._variables["tools"] = self._tools
        if self._tokenizer.encode_chat(question, **self._variables) == without_tools:
            raise ValueError("this model's chat template leaves tools out, so the model would never see them")
        chat_template = self._tokenizer.template_for(self._tools) or ""
        known = self._tokenizer.response_template or response_template_for(chat_template)
        self._response_template = self._response_template or known
        if self._response_template is None:
            raise ValueError("how this model writes a tool call is not known; pass a response_template")

    def _turn(self, added: list[Json], options: dict[str, Any]) -> Iterator[str]:
        messages = [*self.messages, *added]
        prompt = self._tokenizer.encode_chat(messages, **self._variables)
        key = self._options.get("key", jax.random.key(0))
        own: dict[str, Any] = {"key": jax.random.fold_in(key, len(messages)), "prompt_cache": self.prompt_cache}
        written = Continuation(self.model, self._tokenizer, prompt, is_chat=True, **self._options | own | options)

        def pieces() -> Iterator[str]:
            text = ""
            for piece in written.pieces:
                text += piece
                yield piece
            self.messages += [*added, self._message(text, written.tokens, prompt)]

        return pieces()

    def _message(self, text: str, tokens: list[int], prompt: list[int]) -> Json:
        """A chat template writes the calls again from `tool_calls`, so they must not stay in the content too."""
        plain = {"role": "assistant", "content": text}
        if not self._tools or self._response_template is None:
            return plain
        try:
            parsed = self._tokenizer.parse_answer(tokens, prompt, self._response_template, self._tools)
        except ValueError:  # A call that is malformed or cut short stays text.
            return plain
        calls = parsed.get("tool_calls")
        if not calls or not all(map(_is_call, calls)):
            return plain
        content = self._tokenizer.special_pattern.sub("", parsed.get("content", "")).strip()
        return {"role": "assistant", "content": content, "tool_calls": calls}

    def _answer(self, pieces: Iterator[str]) -> Answer:
        text = "".join(pieces)
        return Answer(text, self._latest_calls())

    def _latest_calls(self) -> list[ToolCall]:
        calls = self.messages[-1].get("tool_calls", []) if self.messages else []
        return [ToolCall(call["function"]["name"], call["function"].get("arguments", {})) for call in calls]


def _is_call(call: Json) -> bool:
    function = call.get("function")
    if not isinstance(function, dict):
        return False
    return isinstance(function.get("name"), str) and isinstance(function.get("arguments", {}), dict)
