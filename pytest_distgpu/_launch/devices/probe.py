"""A script that starts CUDA, and prints the GPUs that torch can use as one line of JSON.

NVML would be quicker, but it also counts GPUs that torch cannot use, and may start a thread.
"""

from __future__ import annotations

import json
import sys


def _answer() -> dict[str, object]:
    import torch

    try:
        torch.cuda.init()  # makes no context, so it does not disturb GPUs that others have leased
        devices = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
        return {"uuids": [str(getattr(device, "uuid", "")) for device in devices]}
    except Exception as error:
        return {"error": " ".join(str(error).split()) or type(error).__name__}


if __name__ == "__main__":
    sys.path[:] = json.loads(sys.argv[1])
    print(f"\n{json.dumps(_answer())}")
