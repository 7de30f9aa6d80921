"""Generating text, from tiny models. `pytorch/test_generation.py` has the real ones."""

import json
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnx
import pytest
from language import (
    END,
    greedy,
    llama_logits,
    llama_weights,
    write_json,
    write_llama,
    write_safetensors,
    write_tokenizer,
)

import tenfuse
from tenfuse import Generator, Spec, ops

HI = [{"role": "user", "content": "hi"}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return write_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def llama(folder: Path) -> Generator:
    return Generator(folder, target="cpu")


def test_greedy_text_is_the_same_alone_in_a_batch_and_in_pieces(llama: Generator) -> None:
    prompts = ["a", "Once upon a time, 🦀", "longer than a chunk " * 14]
    wanted = [greedy(prompt, 8) for prompt in prompts]
    assert len(set(wanted)) == 3
    assert [llama.generate(prompt, 8) for prompt in prompts] == wanted
    assert llama.generate(prompts, 8) == wanted
    assert list(llama.stream(prompts[1], 8)) == list(wanted[1])
    assert llama.generate(np.array([[97], [97]]), 8) == [wanted[0]] * 2
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda prompt: llama.generate(prompt, 8), prompts)) == wanted


def test_a_kept_cache_changes_no_answer(llama: Generator) -> None:
    first = llama.generate("shared start", 6)
    for prompt in ["shared start" + first + "!", "shared start", "shared, then not", "s", "other"]:
        assert llama.generate(prompt, 6) == greedy(prompt, 6)
    next(llama.stream("left unfinished"))
    assert llama.generate("left unfinished", 6) == greedy("left unfinished", 6)


def test_a_chat_reads_only_what_is_new(tmp_path: Path) -> None:
    # Its answer is the number of tokens in the call.
    folder = write_export(tmp_path, "shape = Shape(input_ids) answer = Gather(shape, one)")
    generator = Generator(folder)
    chat = [*HI, {"role": "assistant", "content": generator.generate(HI, 1)}, *HI]
    before, after = len(generator.encode(HI)), len(generator.encode(chat))
    assert generator.complete(chat, 1)[0].tokens == [after - before]
    assert generator.complete(HI, 1)[0].tokens == [1]
    generator.release_memory()
    assert generator.complete(HI, 1)[0].tokens == [before]
    assert generator.complete("x" * 300, 1)[0].tokens == [300 - 256]


def test_the_chat_template_is_obeyed(llama: Generator, tmp_path: Path) -> None:
    assert llama.encode(HI) == [*b"USER: hi", END, *b"ASSISTANT: "]
    assert llama.encode([*HI, {"role": "assistant", "content": "ho"}])[-3:] == [*b"ho", END]
    wanted = greedy("USER: hi</s>ASSISTANT: so", 5)
    assert llama.generate([HI, HI], 5, template_variables={"hint": "so"}) == [wanted] * 2
    (write_llama(tmp_path) / "chat_template.jinja").write_text("[{{ messages[0].content }}]")
    assert llama.decode(Generator(tmp_path, target="interp").encode(HI)) == "[hi]"


def test_a_long_prompt_does_not_cut_its_batch_short(llama: Generator) -> None:
    assert llama.generate(["a", "x" * 398], 8) == [greedy("a", 8), greedy("x" * 398, 2)]


def test_all_of_the_tokenizers_files_are_obeyed(tmp_path: Path) -> None:
    def encode(**variables: object) -> list[int]:
        return Generator(tmp_path, target="interp").encode(HI, template_variables=variables)

    tokenizer = write_llama(tmp_path) / "tokenizer.json"
    tokenizer.write_bytes(b"\xef\xbb\xbf" + tokenizer.read_bytes())
    sources = {"default": "{{ bos_token }}<u>", "tool_use": "{{ tools[0] }}"}
    config = {"chat_template": [{"name": name, "template": x} for name, x in sources.items()]}
    write_json(tmp_path, tokenizer_config=config, special_tokens_map={"bos_token": "</s>"})
    assert encode(tools=None) == [END, *b"<u>"]
    assert encode(tools=["f"]) == [*b"f"]
    added = {"added_tokens_decoder": {"257": {"content": "<u>", "special": True}}}
    write_json(tmp_path, tokenizer_config={**config, **added})
    assert encode() == [257]
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates/tool_use.jinja").write_text("file")
    assert encode(tools=[]) == [*b"file"]


def test_the_models_limit_and_forced_tokens(tmp_path: Path) -> None:
    settings = {"max_new_tokens": 3, "forced_bos_token_id": 7, "forced_eos_token_id": 9}
    write_json(write_export(tmp_path, "answer = Identity(one)"), generation_config=settings)
    generator = Generator(tmp_path, target="interp")
    assert [x.tokens for x in generator.complete(["a", "ab"])] == [[7, 1, 9], [1, 1, 9]]
    assert generator.complete("ab", 4)[0].tokens == [1, 1, 1, 9]


def test_a_tied_table_may_be_stored_as_the_head(tmp_path: Path) -> None:
    weights = llama_weights()
    weights["lm_head.weight"] = weights.pop("model.embed_tokens.weight")
    write_safetensors(write_llama(tmp_path) / "model.safetensors", weights)
    assert Generator(tmp_path, target="interp").generate("go", 3) == greedy("go", 3)


def test_one_nan_is_an_error_that_ends_the_stream(tmp_path: Path) -> None:
    weights = llama_weights()
    weights["model.embed_tokens.weight"][ord("z")] = np.nan
    write_safetensors(write_llama(tmp_path) / "model.safetensors", weights)
    stream = Generator(tmp_path, target="interp").stream("ab")
    with pytest.raises(tenfuse.ModelError, match="a logit is NaN"):
        next(stream)
    assert list(stream) == []


def test_sampling_is_seeded(llama: Generator) -> None:
    texts = llama.generate(["a", "a"], 20, 2.0, 7)
    assert texts[0] != texts[1]
    assert texts[0] == llama.generate("a", 20, 2.0, 7) != llama.generate("a", 20, 2.0, 8)
    assert llama.generate("a", 20, 2.0) != llama.generate("a", 20, 2.0)
    narrow: list[Any] = [{"top_k": 1}, {"top_p": 0}, {"min_p": 1}]
    assert {llama.generate("a", 8, 2.0, **options) for options in narrow} == {greedy("a", 8)}


def test_each_way_of_ending(llama: Generator, tmp_path: Path) -> None:
    text = greedy("go", 8)
    stopped, full = llama.complete(["go", "a"], 8, stop=[text[3:6], "none"])
    assert (stopped.text, stopped.finish) == (text[: text.index(text[3:6])], "stop")
    assert (full.text, full.finish) == (greedy("a", 8), "length")
    assert len(llama.generate("x" * 397)) == 3
    assert llama.generate("go", 0) == ""
    settings = json.loads((write_llama(tmp_path) / "generation_config.json").read_text())
    write_json(tmp_path, generation_config=settings | {"eos_token_id": [0, ord(text[4])]})
    [ended] = Generator(tmp_path).complete("go")
    assert (ended.text, ended.finish) == (text[: text.index(text[4])], "end")
    assert ended.tokens[-1] == ord(text[4])


def test_shards_in_bf16_and_quantised(tmp_path: Path) -> None:
    weights = {name: x.astype(ml_dtypes.bfloat16) for name, x in llama_weights().items()}
    (write_llama(tmp_path) / "model.safetensors").unlink()
    places = {name: f"{at % 2}.safetensors" for at, name in enumerate(weights)}
    write_json(tmp_path, **{"model.safetensors.index": {"weight_map": places}})
    for file in set(places.values()):
        write_safetensors(tmp_path / file, {x: weights[x] for x in weights if places[x] == file})
    wanted = greedy("go", 8, weights)
    for wide, dtype in [(False, "bfloat16"), (True, "float32")]:
        generator = Generator(tmp_path, f32_weights=wide)
        assert generator.generate("go", 8) == wanted
        assert {x.name: x.dtype.name for x in generator.graph.weights} == dict.fromkeys(
            weights, dtype
        )
    assert Generator(tmp_path, "int8").generate("go", 2) == wanted[:2]
    assert Generator(tmp_path, "int4").generate("go", 40) != greedy("go", 40, weights)


@pytest.mark.parametrize("targets", [[], ["*_proj"], ["*_proj", "lm_head"]], ids=str)
def test_a_trained_graph_generates(llama: Generator, folder: Path, targets: list[str]) -> None:
    graph, tokens = llama.graph, np.array([llama.encode("say: tenfuse")])
    logits = tenfuse.compile(graph).run({"input_ids": tokens})["logits"]
    np.testing.assert_allclose(logits[0], llama_logits(llama_weights(), tokens[0]), atol=1e-4)

    model = tenfuse.lora(graph, targets) if targets else graph

    def loss(tokens: tenfuse.Var) -> dict[str, tenfuse.Var]:
        logits = model(input_ids=tokens[:, :-1])["logits"]
        return {"loss": ops.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())}

    objective = tenfuse.trace(loss, tokens=Spec((1, 12), "int64"))
    trainer = tenfuse.Trainer(objective, tenfuse.optim.Adam(lr=0.02))
    for _ in range(60):
        trainer.step({"tokens": tokens})
    tuned = Generator(folder, graph=trainer.graph())
    assert tuned.generate("say: ", 7) == "tenfuse" != llama.generate("say: ", 7)
    assert Generator(folder, graph=tuned.cached_graph).generate("say: ", 7) == "tenfuse"
    with pytest.raises(tenfuse.ModelError, match="only lends its weights"):
        Generator(folder, graph=tenfuse.quantize(graph, "int8"))


def parse(text: str) -> onnx.ModelProto:
    imports = '<ir_version: 10, opset_import: ["" : 21, "com.microsoft" : 1]>'
    return onnx.parser.parse_model(f"{imports} model {text}")


CONSTANTS = "<int64 one = {1}, int64 words = {257}, int64[1] last = {-1}, float[2] hot = {0, 1}>"
LOGITS = """size = Shape(input_ids) wide = Expand(answer, size) logits = OneHot(wide, words, hot)"""


def write_export(folder: Path, body: str, more: str = "", past: str = "[b, p]") -> Path:
    """A decoder whose cache is its tokens, and whose likeliest token is the `answer` of `body`."""
    text = f"""
        (int64[b, n] input_ids, int64{past} "past_key_values.0.key" {more})
        => (float[b, n, 257] logits, int64[b, t] "present.0.key") {CONSTANTS}
        {{ "present.0.key" = Concat<axis = 1>("past_key_values.0.key", input_ids) {body} {LOGITS} }}
    """
    write_json(folder, config={"model_type": "other"})
    write_tokenizer(folder)
    (folder / "onnx").mkdir()
    onnx.save(parse(text), folder / "onnx/model.onnx")
    return folder


SUM = 'total = ReduceSum("present.0.key", last) answer = Mod(total, words)'
MASKED = """
    mask = Cast<to = 7>(attention_mask) seen = Mul("present.0.key", mask)
    total = ReduceSum(seen, last) shifted = Add(total, position_ids)
    more = Add(shifted, num_logits_to_keep) answer = Mod(more, words)
"""


def sums(tokens: list[int], count: int, step: int) -> list[int]:
    for _ in range(count):
        tokens = [*tokens, (sum(tokens) + step * len(tokens)) % 257]
    return tokens[-count:]


@pytest.mark.parametrize("is_masked", [False, True])
def test_the_inputs_of_an_export_are_found(tmp_path: Path, is_masked: bool) -> None:
    more = ", int32[b, t] attention_mask, int64[b, n] position_ids, int64 num_logits_to_keep"
    write_export(tmp_path, *((MASKED, more) if is_masked else (SUM,)))
    prompts = [[5], [1, 2, 3], list(range(200))]
    for model in (tmp_path, tmp_path / "onnx/model.onnx"):
        done = Generator(model).complete(prompts, 4)
        assert [one.tokens for one in done] == [sums(one, 4, is_masked) for one in prompts]


def test_grouped_query_attention_is_never_padded(tmp_path: Path) -> None:
    """As onnxruntime-genai exports it. With equal scores, the logits are a mean over the tokens."""
    past, present = (
        ", ".join(f'float[b, 1, {length}, depth] "{name}.0.{x}"' for x in ("key", "value"))
        for name, length in [("past_key_values", "p"), ("present", "t")]
    )
    text = f"""
        (int64[b, n] input_ids, int64[b, t] attention_mask, int64[b, n] position_ids, {past})
        => (float[b, n, 8] logits, {present}) {CONSTANTS.replace("257", "8")} {{
            v = OneHot(input_ids, words, hot) q = Sub(v, v)
            counts = ReduceSum<keepdims = 0>(attention_mask, last) ends = Sub(counts, one)
            size = Shape(attention_mask) total = Gather(size, one)
            ends32 = Cast<to = 6>(ends) total32 = Cast<to = 6>(total)
            logits, "present.0.key", "present.0.value" =
                com.microsoft.GroupQueryAttention<num_heads = 1, kv_num_heads = 1>
                (q, q, v, "past_key_values.0.key", "past_key_values.0.value", ends32, total32)
        }}"""
    decoder = {"filename": "named.onnx", "head_size": 8}
    model = {"decoder": decoder, "eos_token_id": 3, "context_length": 7}
    write_json(tmp_path, genai_config={"model": model, "search": {"do_sample": False}})
    write_tokenizer(tmp_path)
    onnx.save(parse(text), tmp_path / "named.onnx")
    done = Generator(tmp_path).complete([[1, 2, 2], [1, 2, 5, 5, 5], [1, 3, 3], [1, 1, 4]])
    assert [one.tokens for one in done] == [[2] * 4, [5] * 2, [3], [1] * 4]


def test_an_encoder_and_a_merged_decoder(tmp_path: Path) -> None:
    """Each token is the sum of the prompt and of the decoder's tokens."""
    encoder = """
        (int64[b, s] input_ids, int64[b, s] attention_mask) => (int64[b, s] last_hidden_state)
        { last_hidden_state = Add(input_ids, attention_mask) }"""
    decoder = f"""
        (int64[b, n] input_ids, int64[b, s] encoder_hidden_states,
         int64[b, s] encoder_attention_mask,
         int64[b, p] "past_key_values.0.decoder.key", int64[b, s] "past_key_values.0.encoder.key",
         bool[1] use_cache_branch)
        => (float[b, n, 257] logits, int64[b, ?] "present.0.decoder.key",
            int64[?, ?] "present.0.encoder.key") {CONSTANTS} {{
            cross, "present.0.decoder.key", "present.0.encoder.key" = If(use_cache_branch) <
                then_branch = later () => (int64[b, ?] a, int64[b, ?] own, int64[0, 0] none) {{
                    a = Identity("past_key_values.0.encoder.key")
                    own = Concat<axis = 1>("past_key_values.0.decoder.key", input_ids)
                    none = Constant<value = int64[0, 0] {{}}>()
                }},
                else_branch = first () => (int64[b, s] a, int64[b, n] own, int64[b, s] keys) {{
                    keys = Sub(encoder_hidden_states, one) a = Identity(keys)
                    own = Identity(input_ids)
                }}>
            seen = Mul(cross, encoder_attention_mask)
            all = Concat<axis = 1>(seen, "present.0.decoder.key")
            total = ReduceSum(all, last) answer = Mod(total, words) {LOGITS}
        }}"""
    write_json(tmp_path, config={"is_encoder_decoder": True, "decoder_start_token_id": 9})
    write_tokenizer(tmp_path)
    onnx.save(parse(encoder), tmp_path / "encoder_model.onnx")
    onnx.save(parse(decoder), tmp_path / "decoder_model_merged.onnx")
    done = Generator(tmp_path).complete(["a", "bcd"], 4)
    assert [one.tokens for one in done] == [sums([*x, 9], 4, 0) for x in (b"a", b"bcd")]


@pytest.mark.parametrize(
    ("config", "complaint"),
    [
        ({"model_type": "mamba"}, "only llama, mistral, qwen2, qwen3, not 'mamba'.*optimum-cli"),
        ({"rope_scaling": {"type": "longrope"}}, "'longrope' is not one of linear.*optimum-cli"),
        ({"rope_scaling": {"type": "yarn"}}, "needs a positive factor"),
        ({"num_hidden_layers": 3}, "'model.layers.2.input_layernorm.weight' is missing"),
        ({"num_hidden_layers": 1}, "no use for the weight 'model.layers.1"),
        ({"intermediate_size": 7}, r"is f32\[64, 32\], but config.json asks for floats \[7, 32\]"),
        ({"num_key_value_heads": 0}, "do not fit together"),
        ({"vocab_size": None}, "config.json: invalid type"),
    ],
)
def test_bad_models(tmp_path: Path, config: dict[str, Any], complaint: str) -> None:
    with pytest.raises(tenfuse.Error, match=complaint):
        Generator(write_llama(tmp_path, **config))


def test_bad_folders(tmp_path: Path) -> None:
    with pytest.raises(tenfuse.FileError, match=r"there is no config\.json"):
        Generator(tmp_path)
    for name, changes in {"a": {"more": ", int64[b] cursor"}, "b": {"past": "[b, 4]"}}.items():
        with pytest.raises(tenfuse.UnsupportedError, match=r"layout is unknown.*optimum-cli"):
            Generator(write_export(tmp_path / name, SUM, **changes))
    (write_llama(tmp_path / "c") / "tokenizer.json").write_text("{")
    with pytest.raises(tenfuse.ModelError, match=r"tokenizer\.json: not a valid tokenizer"):
        Generator(tmp_path / "c")


@pytest.mark.parametrize(
    ("prompt", "options", "complaint"),
    [
        ("", {}, "the prompt is empty"),
        ([], {}, "the prompt is empty"),
        (["a", ""], {}, "prompt 1: the prompt is empty"),
        ("x" * 400, {}, "400 tokens, but the model's context has room for 399; shorten it"),
        ([999], {}, "999"),
        ([-1], {}, "tokens must be"),
        ("\ud800", {}, "not valid Unicode"),
        (3, {}, "not int"),
        ([{"content": "hi"}], {}, 'must have a "role"'),
        (np.zeros((2, 2)), {}, "takes text, not features"),
        ("a", {"temperature": -1}, "temperature must be 0 or more"),
        ("a", {"top_p": float("nan")}, "top-p must be from 0 to 1"),
        ("a", {"repetition_penalty": 0}, "must be positive"),
        ("a", {"stop": ""}, "stop string is empty"),
        ("a", {"stop": "</s>a"}, "mixes a special token"),
        ("a", {"seed": 0.5}, "seed must be an integer"),
        ("a", {"language": "de"}, "only a multilingual Whisper"),
        ("a", {"num_beams": 2}, "no option 'num_beams'"),
    ],
    ids=lambda value: str(value)[:20].encode(errors="replace").decode(),
)
def test_bad_requests(llama: Generator, prompt: Any, options: Any, complaint: str) -> None:
    with pytest.raises(tenfuse.InputError, match=complaint):
        llama.generate(prompt, **options)


def test_ctrl_c_stops_an_endless_text(tmp_path: Path) -> None:
    generator = Generator(write_export(tmp_path, "answer = Identity(one)"))
    # A shell's background job inherits an ignored SIGINT, and the text would then never end.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # The timer can fire only if the GIL is free.
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        generator.generate("a", sys.maxsize)
    assert generator.complete("a", 2)[0].tokens == [1, 1]


def command(*arguments: object, typed: str = "", **variables: str) -> Any:
    line = [sys.executable, "-m", "tenfuse", "generate", *map(str, arguments)]
    variables["PYTHONPATH"] = str(Path(tenfuse.__file__).parents[1])
    return subprocess.run(line, input=typed, capture_output=True, text=True, env=variables)


def test_the_command(folder: Path, llama: Generator) -> None:
    flags = "--max-tokens 9 --temperature 2 --top-k 9 --top-p .9 --min-p .1 --repetition-penalty 2"
    done = command(folder, "go", "--seed", 1, *flags.split())
    wanted = llama.generate("go", 9, 2, 1, top_k=9, top_p=0.9, min_p=0.1, repetition_penalty=2)
    assert (done.stdout, done.stderr) == (wanted + "\n", "stopped at --max-tokens\n")
    chat = "SYSTEM: s</s>USER: hi</s>ASSISTANT: "
    second = greedy(f"{chat}{greedy(chat, 4)}</s>USER: more</s>ASSISTANT: ", 4)
    typed = f"hi\n\n{'x' * 400}\nmore\n"
    done = command(folder, "--chat", "--system", "s", "--max-tokens", 4, typed=typed)
    assert (done.returncode, done.stderr.count("shorten it")) == (0, 1)
    assert done.stdout.split() == [greedy(chat, 4), second]
    assert command(folder, "").returncode == 1
    assert command(folder).returncode == command(folder, "a", "--top-p", 2).returncode == 2


def test_only_what_is_needed_comes_from_the_hub(tmp_path: Path) -> None:
    files, fetched = write_llama(write_export(tmp_path / "files", SUM)), []

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self) -> Path:
            path = files / self.path.split("/", 5)[5]
            self.send_response(200 if path.exists() else 404)
            self.send_header("X-Repo-Commit", "1" * 40)
            self.send_header("ETag", f'"{path.name}"')
            self.send_header("Content-Length", str(path.stat().st_size if path.exists() else 0))
            self.end_headers()
            return path

        def do_GET(self) -> None:
            path = self.do_HEAD()
            fetched.append(path.stem)
            self.wfile.write(path.read_bytes())

    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
        line, wanted = ("hf:o/r", "go", "--max-tokens", 3), greedy("go", 3) + "\n"
        assert command(*line, **hub).stdout == wanted
        assert fetched == ["config", "generation_config", "tokenizer", "tokenizer_config", "model"]
        assert command("hf:o/r/onnx/model.onnx", *line[1:], **hub).returncode == 0
        assert fetched[5:] == ["model"]
        server.shutdown()
        assert command(*line, **hub, HF_HUB_OFFLINE="1").stdout == wanted


@pytest.mark.parametrize("target", ["cpu", "interp"])
@pytest.mark.parametrize("is_in_place", [True, False])
def test_states_fork_and_truncate(target: str, is_in_place: bool) -> None:
    def step(x: tenfuse.Var, past: tenfuse.Var) -> dict[str, tenfuse.Var]:
        both = ops.concat([past, x], 1)
        return {"y": both.sum(), "present": both if is_in_place else ops.abs(both)}

    graph = tenfuse.trace(step, x=Spec((2, "n", 3)), past=Spec((2, "p", 3)))
    state = tenfuse.compile(graph, target).carry({"present": "past"})
    x = np.arange(24, dtype=np.float32).reshape(2, 4, 3)
    with pytest.raises(tenfuse.InputError, match="no value is being carried"):
        state.fork().truncate(0)
    state.run({"x": x, "past": x[:, :0]})
    fork = state.fork()
    with pytest.raises(tenfuse.InputError, match="has 4 positions, not 5"):
        state.truncate(5)
    state.truncate(1)
    state.run({"x": x[:, 2:]})
    fork.run({"x": x[:, :1]})
    np.testing.assert_array_equal(state.get("past"), x[:, [0, 2, 3]])
    np.testing.assert_array_equal(fork.get("past"), x[:, [0, 1, 2, 3, 0]])
    fork.truncate(0)
    assert fork.run({"x": x})["y"] == x.sum()


def test_a_state_that_does_not_grow_cannot_be_truncated() -> None:
    state = tenfuse.compile(tenfuse.trace(lambda x: x + 1, x=Spec(("n",)))).carry({"y": "x"})
    state.run({"x": np.zeros(3, np.float32)})
    with pytest.raises(tenfuse.InputError, match="does not grow"):
        state.truncate(1)
