import random

from tokenrig.loadtest.runner.ray_worker_pool import Skew


def test_the_guess_is_within_half_the_quickest_trip_however_lopsided_the_others():
    for seed in range(200):
        chance, skew = random.Random(seed), Skew()
        ahead, now, trips = chance.randint(-(10**15), 10**15), 0, []
        while not skew.is_known:
            out, back = (int(10 ** chance.uniform(4, 10)) for _ in range(2))
            skew.add(now, now + out + ahead, now + out + back)
            now += out + back
            trips.append(out + back)
        assert abs(skew.ahead - ahead) <= min(trips) / 2 + 1
