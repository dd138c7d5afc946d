"""An OpenAI server whose delays a test sets, and which records what it did."""

import asyncio
import contextlib
import json
import threading
import time

from aiohttp import web
from prometheus_client import CollectorRegistry, Histogram, generate_latest


class Stub:
    def __init__(self, model="stub", *, first_token=0.005, per_token=0.0, slots=1000, key=None):
        self.model, self.key = model, key
        self.first_token, self.per_token = first_token, per_token
        self.slots = asyncio.Semaphore(slots)
        self.before = lambda number: None  # Runs first, and may return a response of its own.
        self.bodies = []
        self.served = []  # For each answer: when it was asked for, and when each token left.
        self.url = None

        self.registry = CollectorRegistry()
        self.batches = self._histogram("batch_size", [], buckets=(1, 2, 4, 8))
        self.recompiles = self._histogram("recompile_seconds", ["reason"])
        self.misses = self._histogram("onednn_cache_miss_seconds", ["phase"])
        self.batches.labels(model)

    def _histogram(self, name, labels, **options):
        labels = ["model", *labels]
        return Histogram(f"warmserve_{name}", "", labels, registry=self.registry, **options)

    @contextlib.contextmanager
    def running(self, ssl_context=None):
        """Serves from a thread with a loop of its own, which `before` may block."""

        async def start():
            app = web.Application(middlewares=[self._authorize])
            app.router.add_get("/v1/models", self._models)
            app.router.add_get("/metrics", self._metrics)
            app.router.add_post("/v1/{path:.*completions}", self._complete)
            runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
            await runner.setup()
            await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=ssl_context).start()
            return runner

        loop = asyncio.new_event_loop()
        thread = threading.Thread(target=loop.run_forever, daemon=True)
        thread.start()
        runner = asyncio.run_coroutine_threadsafe(start(), loop).result()
        self.url = f"{'https' if ssl_context else 'http'}://127.0.0.1:{runner.addresses[0][1]}"
        try:
            yield self
        finally:
            asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            loop.close()

    @web.middleware
    async def _authorize(self, request, handler):
        if self.key and request.headers.get("Authorization") != f"Bearer {self.key}":
            return error(401, "A key is needed.")
        return await handler(request)

    async def _models(self, request):
        return web.json_response({"data": [{"id": self.model, "max_model_len": 1000}]})

    async def _metrics(self, request):
        return web.Response(body=generate_latest(self.registry))

    async def _complete(self, request):
        asked, body = time.perf_counter(), await request.json()
        self.bodies.append(body)
        if (own := self.before(len(self.bodies))) is not None:
            return own
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        choice = {"delta": {"content": "é"}} if "messages" in body else {"text": "é"}
        sent = []
        async with self.slots:
            for index in range(body["max_tokens"]):
                await asyncio.sleep(self.per_token if index else self.first_token)
                await response.write(_event({"choices": [choice]}))
                sent.append(time.perf_counter())
        self.served.append((asked, sent))
        usage = {"prompt_tokens": 7, "completion_tokens": len(sent)}
        await response.write(_event({"choices": [], "usage": usage}) + b"data: [DONE]\n\n")
        return response


def error(status, message):
    return web.json_response({"error": {"message": message}}, status=status)


def _event(data):
    return f"data: {json.dumps(data)}\r\n\r\n".encode()
