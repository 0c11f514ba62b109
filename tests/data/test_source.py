import threading
import time
from concurrent.futures import ThreadPoolExecutor

from calib.data.source import shared_cache


def test_threads_that_want_one_file_share_one_decoding():
    opened, together = [], threading.Barrier(4)

    @shared_cache(2)
    def decode(file):
        opened.append(file)
        time.sleep(0.02)
        return [file]

    def read(_):
        together.wait()
        return decode(7)

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(read, range(4)))
    assert opened == [7]
    assert all(result is results[0] for result in results)


def test_only_the_last_files_stay_open():
    opened = []
    decode = shared_cache(2)(opened.append)
    for file in (0, 1, 0, 2, 0, 1):
        decode(file)
    assert opened == [0, 1, 2, 1]
