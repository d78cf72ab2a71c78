from pathlib import Path

RESULTS = Path(__file__).with_name("results.json")
MODEL_BYTES = 2_400_000_000  # with room to spare
FLOORS = ("bare", "raw", "cp ", "memcpy")  # how the labels of the machine's floors begin
PEER_RUNS = 2  # at most, since they take far longer than the others
