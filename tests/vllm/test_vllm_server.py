"""`vllm serve` with a pruned SmolLM2, compiled and with CUDA graphs, against transformers with the same folder.

The servers find spmul by its entry point alone. SPMUL_TEST_MODEL names a local copy of the model.
"""

import contextlib
import http.client
import json
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import transformers

import spmul.models
from spmul.torch import sparsify

pytestmark = pytest.mark.skipif(
    not torch.cuda.is_available() and os.environ.get("SPMUL_REQUIRE_GPU") != "1", reason="needs a GPU"
)

MODEL = os.environ.get("SPMUL_TEST_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
TEXT = Path(__file__).parents[2] / "LICENSE"
DENSE = ["layers.0.self_attn.k_proj", "layers.1.mlp.up_proj", "layers.1.mlp.down_proj"]
# Each form's options, and the mean gap in log-probability that rounding explains. 8-bit tokens round coarsely.
FORMS = {
    "bf16": ({}, 0.1),
    "int8": ({"quantize": torch.int8}, 0.35),
    "fp8": ({"quantize": torch.float8_e4m3fn}, 0.35),
    "4-bit": ({"bits": 4}, 0.1),
}
QUESTIONS = [
    "What is the capital of France?",
    "Write one sentence about the sea.",
    "Name three colours.",
    "What is a software licence?",
    "Summarise this: " + TEXT.read_text()[:3000],  # More tokens than any CUDA graph holds.
]


class Server:
    def __init__(self, folder):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.log = folder.with_name(f"{folder.name}-{self.port}.log")
        options = f"--host 127.0.0.1 --port {self.port} --served-model-name pruned --max-model-len 2048"
        small = f"--max-num-seqs 8 --gpu-memory-utilization 0.05 --kv-cache-memory-bytes {1 << 28}"
        command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", folder, *options.split(), *small.split()]
        environment = os.environ | {"VLLM_CACHE_ROOT": str(folder.with_name("cache")), "VLLM_LOGGING_LEVEL": "INFO"}
        with self.log.open("w") as log:
            self.process = subprocess.Popen(command, env=environment, stdout=log, stderr=log, start_new_session=True)

    def request(self, path, body=None):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)) as connection:
            method, text = ("GET", None) if body is None else ("POST", json.dumps(body))
            connection.request(method, path, text, {"Content-Type": "application/json"})
            response = connection.getresponse()
            reply = response.read()
        assert response.status == 200, f"{reply}\n{self.log.read_text()}"
        return json.loads(reply)

    def wait(self):
        deadline = time.monotonic() + 600
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(ConnectionError):
                return self.request("/v1/models")
            time.sleep(0.5)
        pytest.fail(f"the server did not start:\n{self.log.read_text()}")

    def ask(self, question):
        """The prompt's length, the tokens of prompt and answer, and the log-probability of each but the first."""
        body = {"model": "pruned", "messages": [{"role": "user", "content": question}], "max_tokens": 24}
        body |= {"temperature": 0, "logprobs": True, "prompt_logprobs": 0, "return_token_ids": True}
        reply = self.request("/v1/chat/completions", body)
        prompt, (answer,) = reply["prompt_token_ids"], reply["choices"]
        pairs = zip(prompt[1:], reply["prompt_logprobs"][1:], strict=True)
        scores = [each[str(token)] for token, each in pairs] + answer["logprobs"]["content"]
        return len(prompt), torch.tensor(prompt + answer["token_ids"]), torch.tensor([s["logprob"] for s in scores])

    def close(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)  # Its engine is a child process.
        self.process.wait()


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("served")
    spmul.models.prune(MODEL, root / "bf16", method="wanda", text=TEXT, tokens=2048, context=512, skip=DENSE)
    for form, (options, _) in list(FORMS.items())[1:]:
        model = spmul.models.load(root / "bf16", device="cuda")
        sparsify(model, skip=[*DENSE, "lm_head"], **options)
        model.save_pretrained(root / form)
        transformers.AutoTokenizer.from_pretrained(root / "bf16").save_pretrained(root / form)
    return {form: root / form for form in FORMS}


@pytest.fixture(scope="module")
def servers(folders):
    """They start side by side, and share a compile cache."""
    with contextlib.ExitStack() as stack:
        yield {form: stack.enter_context(contextlib.closing(Server(folder))) for form, folder in folders.items()}


@torch.no_grad()
def log_probabilities(model, ids):
    return model(ids[None].to(model.device)).logits[0, :-1].float().log_softmax(-1).cpu()


def compare(server, folder, tolerance):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, device_map="cuda")
    server.wait()
    with ThreadPoolExecutor() as pool:
        replies = [server.ask(QUESTIONS[0]), *pool.map(server.ask, QUESTIONS)]  # Alone, and then in a batch.
    gaps, regrets = [], []
    for start, ids, got in replies:
        every = log_probabilities(model, ids)
        want = every.gather(1, ids[1:, None])[:, 0]
        gaps.append((got - want).abs())
        regrets.append((every.amax(1) - want)[start - 1 :])
    gap, regret = torch.cat(gaps).mean(), torch.cat(regrets)
    same = (regret == 0).float().mean()
    print(f"{folder.name}: mean gap {gap:.3f}, same token {same:.3f} of {len(regret)}, worst regret {regret.max():.3f}")
    assert gap < tolerance
    # Each token of an answer is the one that transformers would write next, or else nearly tied with it.
    assert same > 0.7 and regret.max() < 8 * tolerance


@pytest.mark.parametrize("form", FORMS)
def test_answers_and_log_probabilities_are_those_of_transformers(servers, folders, form):
    compare(servers[form], folders[form], FORMS[form][1])
    log = servers[form].log.read_text()
    assert "quantization=spmul" in log and "torch.compile" in log and "Graph capturing finished" in log


def test_the_comparison_would_notice_other_weights(servers):
    servers["bf16"].wait()
    _, ids, got = servers["bf16"].ask(QUESTIONS[0])
    dense = transformers.AutoModelForCausalLM.from_pretrained(MODEL, device_map="cuda")
    want = log_probabilities(dense, ids).gather(1, ids[1:, None])[:, 0]
    assert (got - want).abs().mean() > 2 * max(tolerance for _, tolerance in FORMS.values())


def test_a_second_start_loads_what_the_first_compiled(servers, folders):
    servers["fp8"].wait()
    with contextlib.closing(Server(folders["fp8"])) as again:
        compare(again, folders["fp8"], FORMS["fp8"][1])
        assert "Directly load" in again.log.read_text()
