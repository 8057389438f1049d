"""vLLM, llama.cpp and Ollama as servers on loopback, each running one standalone export."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import psutil
from transformers import AutoTokenizer

Chat = list[dict[str, Any]]
_START_SECONDS = 900
_CONTEXT = 2048  # tokens for each request


@dataclass
class Server:
    """Requests set no decoding option, so that the export's own defaults are what is measured."""

    programs: Path  # as `make runtime-check` installs them
    export: Path
    quantization: str
    parallel: int
    threads: int

    takes_variables = True
    health = "/health"

    def command(self) -> tuple[list[Any], dict[str, Any]]:
        """The command that starts it, and its environment."""
        raise NotImplementedError

    def prompt_ids(self, chat: Chat, variables: dict[str, Any]) -> list[int]:
        raise NotImplementedError

    def load(self) -> None:
        """Load the model, if the server does not as it starts."""

    def answer(self, chat: Chat, variables: dict[str, Any]) -> tuple[str, int]:
        """The reply, and its number of tokens."""
        found = self.post("/v1/chat/completions", _request(chat, variables))
        return found["choices"][0]["message"]["content"] or "", found["usage"]["completion_tokens"]

    def post(self, route: str, body: dict[str, Any] | None = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        request = Request(f"http://127.0.0.1:{self.port}{route}", data, {"Content-Type": "application/json"})
        try:
            with build_opener(ProxyHandler({})).open(request) as response:
                return json.loads(response.read() or "{}")
        except HTTPError as error:
            raise OSError(f"{route}: {error.read().decode()}") from error

    @contextmanager
    def running(self, log: Path) -> Iterator[None]:
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        command, environment = self.command()
        self.environment = os.environ | {name: str(value) for name, value in environment.items()}
        with log.open("w") as output:
            process = psutil.Popen(list(map(str, command)), env=self.environment, stdout=output, stderr=output)
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not self._is_up():
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"The server did not start. See {log}.")
                time.sleep(0.5)
            self.load()
            yield
        finally:
            family = [*process.children(recursive=True), process] if process.poll() is None else []
            for member in family:
                with suppress(psutil.NoSuchProcess):
                    member.kill()
            psutil.wait_procs(family, timeout=30)

    def _is_up(self) -> bool:
        with suppress(OSError):
            return self.post(self.health) is not None
        return False

    def gguf(self) -> Path:
        """The export as llama.cpp's converter writes it. That lacks Q4_K_M, which is made from its bf16."""
        path = self.export.with_name(f"{self.quantization}.gguf")
        if not path.exists():
            converter, partial = self.programs / "converter", path.with_suffix(".partial")
            is_direct = self.quantization == "Q8_0"
            converted = partial if is_direct else path.with_name("bf16.partial")
            flags: list[Any] = ["--outtype", "q8_0" if is_direct else "bf16", "--outfile", converted]
            paths = {"PYTHONPATH": str(converter / "packages")}
            _run([sys.executable, converter / "convert_hf_to_gguf.py", self.export, *flags], os.environ | paths)
            if not is_direct:
                _run([self.programs / "llama.cpp/bin/llama-quantize", converted, partial, self.quantization])
                converted.unlink()
            partial.rename(path)
        return path


class Vllm(Server):
    def command(self) -> tuple[list[Any], dict[str, Any]]:
        flags = ["--host", "127.0.0.1", "--port", self.port, "--served-model-name", "export", "--enforce-eager"]
        flags += ["--max-model-len", _CONTEXT, "--max-num-seqs", self.parallel, "--dtype", self.quantization]
        flags += ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]  # or it refuses a chat with tools
        # No usage reports, and no look-up of this host's outside address.
        environment = {"VLLM_NO_USAGE_STATS": 1, "DO_NOT_TRACK": 1, "VLLM_HOST_IP": "127.0.0.1", "PYTHONPATH": ""}
        environment |= {"GLOO_SOCKET_IFNAME": "lo", "VLLM_CPU_KVCACHE_SPACE": 2, "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
        program = self.programs / "vllm/bin/vllm"
        return [program, "serve", self.export, *flags], environment | {"OMP_NUM_THREADS": self.threads}

    def prompt_ids(self, chat: Chat, variables: dict[str, Any]) -> list[int]:
        request = _request(chat, variables) | {"max_tokens": 1, "return_token_ids": True}
        return self.post("/v1/chat/completions", request)["prompt_token_ids"]


class LlamaCpp(Server):
    def command(self) -> tuple[list[Any], dict[str, Any]]:
        limit = json.loads((self.export / "generation_config.json").read_text())["max_new_tokens"]
        flags = ["--host", "127.0.0.1", "--port", self.port, "--threads", self.threads, "--n-predict", limit]
        flags += ["--parallel", self.parallel, "--ctx-size", self.parallel * _CONTEXT, "--cache-ram", 0]
        return [self.programs / "llama.cpp/bin/llama-server", "--model", self.gguf(), *flags], {}

    def prompt_ids(self, chat: Chat, variables: dict[str, Any]) -> list[int]:
        prompt = self.post("/apply-template", _request(chat, variables))["prompt"]
        return self.post("/tokenize", {"content": prompt, "add_special": True})["tokens"]


class Ollama(Server):
    """Its template has no `tuned`, so the original model's prompt is sent as raw text."""

    takes_variables = False
    health = "/api/version"

    def command(self) -> tuple[list[Any], dict[str, Any]]:
        self.home = self.export.absolute().with_name("ollama")
        shutil.rmtree(self.home, ignore_errors=True)
        self.home.mkdir()
        (self.home / "model.gguf").hardlink_to(self.gguf())
        shutil.copyfile(self.export / "Modelfile", self.home / "Modelfile")
        self.tokenizer = AutoTokenizer.from_pretrained(self.export)
        options = {"num_thread": self.threads, "num_ctx": _CONTEXT}
        self.common: dict[str, Any] = {"model": "export", "stream": False, "options": options}
        environment = {"HOME": self.home, "OLLAMA_MODELS": self.home / "models", "OLLAMA_NO_CLOUD": 1}
        environment |= {"OLLAMA_HOST": f"127.0.0.1:{self.port}", "OLLAMA_NUM_PARALLEL": self.parallel}
        return [self.programs / "ollama/bin/ollama", "serve"], environment

    def load(self) -> None:
        _run([self.programs / "ollama/bin/ollama", "create", "export", "-f", self.home / "Modelfile"], self.environment)
        self.post("/api/generate", self.common)

    def prompt_ids(self, chat: Chat, variables: dict[str, Any]) -> list[int]:
        """Ollama shows a chat's prompt only as text, and ids only for a completion."""
        rendered = self.post("/api/chat", self.common | {"messages": chat, "_debug_render_only": True})
        request = self.common | {"prompt": rendered["_debug_info"]["rendered_template"], "template": "{{ .Prompt }}"}
        found = self.post("/api/generate", request | {"options": self.common["options"] | {"num_predict": 1}})
        return found["context"][: found["prompt_eval_count"]]

    def answer(self, chat: Chat, variables: dict[str, Any]) -> tuple[str, int]:
        if not variables:
            found = self.post("/api/chat", self.common | {"messages": chat})
            return found["message"]["content"], found["eval_count"]
        prompt = self.tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False, **variables)
        found = self.post("/api/generate", self.common | {"prompt": prompt, "raw": True})
        return found["response"], found["eval_count"]


def _request(chat: Chat, variables: dict[str, Any]) -> dict[str, Any]:
    others = {name: value for name, value in variables.items() if name != "tools"}
    tools = {"tools": variables["tools"]} if "tools" in variables else {}
    return {"model": "export", "messages": chat, "chat_template_kwargs": others} | tools


def _run(command: list[Any], environment: dict[str, str] | None = None) -> None:
    done = subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{command[:2]} failed:\n{done.stderr[-2000:]}")
