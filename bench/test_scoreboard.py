"""The table of speed targets that ends a benchmark run. This test times nothing."""

from collections import Counter

import scoreboard


def test_the_table_of_targets():
    board, group = scoreboard.Scoreboard(), scoreboard.mixed_group("paper", 1)
    board.seconds[group] = {
        **dict(zip(scoreboard.PEERS, (9, 8, 6, 7), strict=True)),
        "engine fp32": 7,
        "engine int8": 1,
    }
    found = {one.figure.strip(): one[2:] for one in board.verdicts()}
    assert found["paper int8"] == (6, "met")
    assert found["one template over the best peer: paper fp32"] == (6 / 7, "MISSED")
    assert Counter(verdict for _, verdict in found.values())["not measured"] == len(found) - 2
    assert list(board.lines())[-2:] == [
        "\nMore than 10 % behind a peer: 1 of 2.",
        f"  {group}: engine fp32 takes 1.17 of the time of batched PyTorch, compiled",
    ]
    del board.seconds[group]["ONNX Runtime"]
    assert all(one.measured is None for one in board.verdicts())
