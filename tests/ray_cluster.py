"""Holds a Ray cluster on loopback, and prints its address. It ends when its standard input does."""

import sys

from solorl.integrations.ray import connected

if __name__ == "__main__":
    with connected(None) as ray:
        print(ray.get_runtime_context().gcs_address, flush=True)
        sys.stdin.read()
