"""What the tests run on the nodes. It imports little, so that it starts quickly."""

import os
import time

from tokenrig.process.channel import FrameReader


def echo(channel):
    channel.send([dict(os.environ), time.monotonic()])
    for message in channel.receive(FrameReader(object)):
        if message == "exit":
            os._exit(3)
        channel.send(message)


def few(environment):
    wanted = ("PYTHONPATH", "TOKENRIG_TESTS_NODE", "CUDA_VISIBLE_DEVICES", "ONLY_HERE")
    return {name: environment[name] for name in wanted if name in environment}
