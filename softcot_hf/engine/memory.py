"""How much memory is left. Linux grants memory that it does not have, and kills the process when it is used."""

import proclimits
import psutil


def available_bytes() -> int:
    """The machine's free memory, or what its container's limit leaves if that is less. Idle page cache is free."""
    machine, container = psutil.virtual_memory().available, proclimits.get_memory_budget()
    return min(machine, container.available) if container else machine
