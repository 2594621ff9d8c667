"""The ways in which a kind of test may differ from a marked one."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Policy:
    """How ranks are to treat a test. The defaults are those of a marked test; modes change them."""

    # Starting.
    torchrun_variables: bool = True  # ranks get RANK, WORLD_SIZE and the others
    may_span_nodes: bool = True  # under --distgpu-multinode
    may_reuse_ranks: bool = True  # under --distgpu-reuse
    ranks_import_tests: str = ""  # why no template may import the test's files for its ranks
    keep_ranks_for: str = ""  # consecutive tests that give one name share ranks, with their state

    # pytest in a rank.
    all_fixtures_per_rank: bool = False  # whatever their scope, and tmp_path too
    params_from_pytest: bool = True  # a rank that collects again takes the pytest process's values
    ranks_judge_skip_marks: bool = False  # else the pytest process alone does
    check_world_size_name: bool = True  # a fixture or attribute `world_size` must count the ranks

    # Ending.
    exit_is_no_fault: bool = False  # the job's owner judges the ranks' exit codes itself
    skip_codes: dict[int, str] = field(default_factory=dict)  # exit codes, with a skip's reason
