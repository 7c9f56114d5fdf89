"""Counts what JAX compiles, or fetches from its cache on disk."""

import contextlib

import jax


@contextlib.contextmanager
def counted():
    names = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            names.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
