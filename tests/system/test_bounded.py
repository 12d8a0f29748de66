"""The bounded cache keeps the newest entries, whatever threads do to it."""

import sys
from concurrent.futures import ThreadPoolExecutor

from fusewright.system.bounded import BoundedCache


def test_the_entry_that_was_stored_longest_ago_goes():
    cache = BoundedCache(3)
    assert [cache.store(key, key.upper()) for key in "abcad"] == list("ABCAD")
    assert cache == {"c": "C", "a": "A", "d": "D"}


def test_a_cache_with_no_room_still_returns_the_value():
    for cache in (BoundedCache(0), BoundedCache(-1)):
        assert cache.store("a", 1) == 1 and not cache


def test_threads_may_fill_it_at_once():
    cache, interval = BoundedCache(4), sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            totals = list(pool.map(lambda t: sum(cache.store((t, n), n) for n in range(20_000)), range(4)))
    finally:
        sys.setswitchinterval(interval)
    assert totals == [sum(range(20_000))] * 4 and len(cache) <= 4
