"""The real llama.cpp, as a server on this machine."""

import contextlib
import json
import shutil
import socket
import subprocess
import time
import urllib.error
import urllib.request

import pytest
import torch

needs_llama_cpp = pytest.mark.skipif(
    not shutil.which("llama-server"), reason="llama.cpp is not on the PATH; `make llama-cpp` installs it"
)
_EXACT = "-np 1 -t 1 -fa off -ctk f32 -ctv f32 -ngl 0 --fit off --cache-ram 0 --no-warmup --no-webui"


class Server:
    def __init__(self, port):
        self.address = f"http://127.0.0.1:{port}"
        self.opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(self, path, **body):
        request = urllib.request.Request(f"{self.address}/{path}", json.dumps(body).encode() if body else None)
        with self.opener.open(request, timeout=120) as response:
            return json.load(response)

    def tokens(self, text, **options):
        return self.ask("tokenize", content=text, **options)["tokens"]

    def log_probabilities(self, ids, vocab_size, printable):
        """Of the next token. The server reports them only if it writes a whole character, so it is made to."""
        options = {"n_predict": 1, "n_probs": vocab_size, "temperature": 0, "logit_bias": [[printable, 1000]]}
        (found,) = self.ask("completion", prompt=ids, cache_prompt=False, **options)["completion_probabilities"]
        by_id = {entry["id"]: entry["logprob"] for entry in found["top_logprobs"]}
        return torch.tensor([by_id[number] for number in range(vocab_size)])


@contextlib.contextmanager
def serving(model, context=256, options=_EXACT):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        server = Server(port := probe.getsockname()[1])
    command = ["llama-server", "-m", model, "-c", str(context), "--host", "127.0.0.1", "--port", str(port)]
    log = model.with_suffix(".log")
    with log.open("w") as file, subprocess.Popen([*command, *options.split()], stdout=file, stderr=file) as process:
        try:
            for _ in range(1200):
                assert process.poll() is None, log.read_text(errors="replace")[-1500:]
                with contextlib.suppress(urllib.error.URLError, ConnectionError):
                    server.ask("health")
                    break
                time.sleep(0.05)
            yield server
        finally:
            process.kill()
