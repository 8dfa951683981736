"""What to do about a pipeline that has to fast-forward. It names only what the user can change."""

from resilient_loader.pipelines.plan.stages import Plan, offers_position
from resilient_loader.pipelines.plan.table import is_grains


def to_avoid_fast_forwards(plan: Plan, *, streams: bool) -> str:
    """The advice for a plan. `streams` says that some source has been seen to stream."""
    fixes = []
    to_probe = (one for one in plan.sources if streams and one.kind != "indexed")
    if names := sorted({one.name for one in to_probe if not offers_position(one.reader)}):
        fixes.append(
            f"give {' or '.join(names)} two methods: state_dict(self), which returns its position "
            "as JSON values, and load_state_dict(self, state), which goes there. Or read a source "
            "by index, such as ArrayRecord files."
        )
    if names := sorted({type(one).__name__ for one in plan.unknown_stages if not is_grains(one)}):
        fixes.append(
            f"have the iterator of {' and of '.join(names)} save all that it keeps in get_state, "
            "and take it back in set_state."
        )
    in_the_way = (s for s in plan.stages if streams and s.kind and not s.row.passes_bookmarks)
    if names := sorted({stage.name for stage in in_the_way}):
        fixes.append(f"leave out {' and '.join(names)}, which no bookmark gets through.")
    if not fixes and any(stage.is_hugging_face for stage in plan.own):
        fixes.append("build the Hugging Face stream without what is named above, or index it.")
    return " Also ".join(fixes) or "keep no count, buffer or generator in a source or a transform."
