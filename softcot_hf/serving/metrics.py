"""What `/metrics` shows. No label's value comes from a client, so the number of series is bounded."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, ["model", *labels], "softcot", registry=registry)

        def seconds(name: str, meaning: str) -> Histogram:
            return Histogram(name, meaning, ["model"], "softcot", registry=registry, buckets=_SECONDS)

        self.requests = counter("requests", "Chat completions and errors. 499 is a client that left.", "status")
        self.prompt_tokens = counter("prompt_tokens", "Tokens in prompts, with the thoughts.")
        self.completion_tokens = counter("completion_tokens", "Tokens in replies.")
        self.first_token = seconds("time_to_first_token_seconds", "From a request's arrival to its first token.")
        self.duration = seconds("request_duration_seconds", "From a request's arrival to its last token.")
        self.chains = Gauge("softcot_chains_in_flight", "Chains of the unfinished requests.", registry=registry)
