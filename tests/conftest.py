import gc
import json
import os
import subprocess
import sys
from functools import cache
from http.server import ThreadingHTTPServer
from pathlib import Path
from threading import Thread

import pytest
import torch
from gpu_stand_ins import as_on_cuda, kernel  # noqa: F401 (they are fixtures)
from guessing import answers, fresh, guess_command, guesser  # noqa: F401 (they are fixtures)
from tiny import make_encoder, make_model
from transformers import TrainerCallback

from softcot_hf import SoftCoTForCausalLM
from softcot_hf.cli import main
from softcot_hf.data.generated import demo_rows
from softcot_hf.methods import softcot as softcot_method

# Tests compare exactly with plain computations on a CPU, and the commands would take any GPU. See test_gpu.py.
if not os.environ.get("SOFTCOT_TEST_GPU"):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

ROOT = Path(__file__).parent.parent


def pytest_collection_finish():
    gc.freeze()  # each Trainer collects garbage several times, and would walk through all of torch and transformers


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A family's name -> the folder of a tiny model."""
    return cache(lambda family, **changes: make_model(family, tmp_path_factory.mktemp(family), **changes))


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    """A model type -> the folder of a tiny encoder."""
    return cache(lambda model_type="bert": make_encoder(model_type, tmp_path_factory.mktemp(model_type)))


@pytest.fixture(scope="session")
def pair(tiny):
    """A model whose thoughts differ between questions, as an untrained projector's do not."""

    def build(backbone="llama", assistant="qwen2", **options):
        folders = tiny(backbone), tiny(assistant)
        torch.manual_seed(0)  # after them, because building one draws numbers too
        model = SoftCoTForCausalLM.from_models(*folders, **options)
        weight = model.projector.weight
        noise = torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))
        weight.data.copy_(noise * (0.005 if model.config.projector_init == "scaled" else 0.1))
        return model

    return build


@pytest.fixture
def model(pair):
    return pair()


@pytest.fixture(scope="session")
def saved(pair, tmp_path_factory):
    """A model folder. Tests that change it take a copy."""
    folder = tmp_path_factory.mktemp("saved")
    pair().save_pretrained(folder)
    return str(folder)


@pytest.fixture
def data(tmp_path):
    """A user's file of 24 rows."""
    path = tmp_path / "rows.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in demo_rows("train")[:24]))
    return str(path)


@pytest.fixture(scope="session")
def public():
    """A folder that holds the public data, which the project does not ship."""
    folder = Path(os.environ.get("SOFTCOT_TEST_DATA", ROOT.parent / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("The public data is not here. SOFTCOT_TEST_DATA names its folder.")
    return folder


@pytest.fixture
def train(tiny, data):
    """A short training command, which lacks only its --output-dir."""
    models = ["--backbone", tiny("llama"), "--assistant", tiny("qwen2")]
    return ["train", *models, "--data", data, "--recipe=gold", "--max-steps=4", "--max-new-tokens=4"]


@pytest.fixture
def softcot(capsys):
    """Run the command, and give what it printed."""

    def run(*arguments):
        capsys.readouterr()
        main([str(argument) for argument in arguments])
        return capsys.readouterr().out

    return run


@pytest.fixture
def refused(softcot, capsys):
    """Run a command that must fail, and give its one line of error."""

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            softcot(*arguments)
        lines = capsys.readouterr().err.strip().splitlines()
        assert stop.value.code and ": error: " in lines[-1]
        return lines[-1]

    return run


@pytest.fixture
def kill_after(monkeypatch):
    """Interrupt training once, after so many steps. Gives a list that grows with each step begun."""

    def arrange(steps):
        begun = []

        def count(self, *_, **__):
            if type(self).__name__ == "DefaultFlowCallback":
                begun.append(1)
                if len(begun) == steps + 1:
                    raise KeyboardInterrupt

        monkeypatch.setattr(TrainerCallback, "on_step_begin", count)
        return begun

    return arrange


@pytest.fixture
def read(monkeypatch):
    """A list that gains the size of each batch of questions that an assistant reads."""
    sizes, states = [], softcot_method.last_states
    monkeypatch.setattr(softcot_method, "last_states", lambda *args: sizes.append(len(args[1])) or states(*args))
    return sizes


@pytest.fixture
def python(tmp_path):
    """Run a fresh interpreter, and give what it printed."""

    def run(*arguments, **environment):
        command, environment = [sys.executable, *map(str, arguments)], os.environ | environment
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=900)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


@pytest.fixture
def two_processes(python):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    return lambda *arguments: python(*launcher, *meeting, *arguments, CUDA_VISIBLE_DEVICES="")


@pytest.fixture
def serve():
    """Start a request handler on loopback, and give its server, which has a `url`."""
    servers = []

    def start(handler):
        server = ThreadingHTTPServer(("127.0.0.1", 0), handler)
        server.url = f"http://127.0.0.1:{server.server_port}"
        Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        servers.append(server)
        return server

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture
def harmful(train, model, data, tmp_path):
    """A training command whose scorer likes only what the bare backbone writes. Its last argument is the folder."""
    questions = [json.loads(line)["question"] for line in Path(data).read_text().splitlines()]
    solutions = model.solve(questions, num_thoughts=0, max_new_tokens=4)
    bare = {question: own.chains[0].text.strip() for question, own in zip(questions, solutions, strict=True)}
    rule = f"[float(text.strip() == {bare}[question]) for text, question in zip(completions, prompts)]"
    (tmp_path / "rules.py").write_text(f"def as_bare(completions, prompts):\n    return {rule}\n")
    flags = [f"--scorer={tmp_path / 'rules.py'}:as_bare", "--max-steps=2", "--validation-rows=12"]
    return [*train, *flags, "--output-dir", str(tmp_path / "out")]
