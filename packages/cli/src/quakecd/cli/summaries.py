"""The results of `evaluate`, `calibrate`, `explain` and `sweep`, as text for a terminal."""

from typing import Any

from quakecd.cli.tables import percent, table

MOST_PROMPTS, PROMPT_WIDTH = 20, 60


def describe_evaluation(result: dict[str, Any]) -> str:
    def row(method: dict[str, Any]) -> list[str]:
        windows = method["tiles"]
        interval = " to ".join(map(percent, windows["intervals"]["accumulated"]["f1"])) if windows["intervals"] else "-"
        scores = [percent(windows["accumulated"][name]) for name in ("precision", "recall", "f1")]
        others = windows["per_image"], windows["oracle"]["accumulated"], windows["normalised"]["accumulated"]
        return [method["name"], *scores, interval, *(percent(each["f1"]) for each in others)]

    titles = ["", "precision", "recall", "F1", "95% interval", "F1 per window", "oracle F1", "normalised"]
    lines = [table(titles, [row(method) for method in result["methods"]])]
    for method in result["methods"]:
        lines += [_describe_prompts(method)] if method["prompts"] else []
        if faults := [f"{n} {status}" for status, n in (method["statuses"] or {}).items() if n and status != "VALID"]:
            lines.append(f"Answers of {method['name']} that are not valid: {', '.join(faults)}.")
        if reranked := method["traces"] and method["traces"]["reranker"]:
            floor = "" if reranked["mismatched"] is None else f" ({reranked['mismatched']:.2f} if mismatched)"
            lines.append(f"The reranker gives the traces of {method['name']} {reranked['score']:.2f}{floor}.")
        if changed := method["captions"] and method["captions"]["changed"]:
            lines.append(
                f"Against the captions of windows with change, {method['name']} has BLEU-4 {changed['bleu_4']:.3f} "
                f"and CIDEr-D {changed['cider_d']:.3f} ({changed['mismatched']:.3f} if mismatched, and "
                f"{changed['constant']:.3f} for the best constant caption)."
            )
        if (agreement := method["traces"] and method["traces"]["agreement"]) and agreement["changed"] is not None:
            lines.append(
                f"Where the label is not empty, the traces of {method['name']} "
                f"have an agreement of {agreement['changed']:.1%}."
            )
    lines += [result["summary"], *filter(None, (each["no_interval"] for each in result["comparisons"][:1]))]
    scope = f"The split is {result['split']}. Scores are accumulated, in percent: {result['protocol']}."
    return "\n".join([*lines, scope, f"The report is {result['page']}, and its numbers are in {result['json']}."])


def _describe_prompts(method: dict[str, Any]) -> str:
    from quakecd.eval.summary import prompts_shown

    def row(title: str, scores: dict[str, float]) -> list[str]:
        return [title, *(percent(scores[name]) for name in ("precision", "recall", "f1", "iou"))]

    scores, shown = method["prompts"], prompts_shown(method, MOST_PROMPTS)
    # `repr` keeps a prompt's newlines and escape codes off the terminal.
    rows = [row(repr(text[:PROMPT_WIDTH]) + "..." * (len(text) > PROMPT_WIDTH), scores[text]) for text in shown]
    rows.append(row(f"mean of {len(scores):,} prompt(s)", method["prompt_mean"]))
    title = f"{method['name']} by prompt" + ", the best and the worst" * (len(shown) < len(scores))
    return table([title, "precision", "recall", "F1", "IoU"], rows)


def describe_calibration(result: dict[str, Any]) -> str:
    def row(target: dict[str, Any]) -> list[str]:
        errors = (target[f"error_{key}"] for key in ("before", "after", "across_halves"))
        return [target["target"] or "-", str(target["scenes"]), *("-" if it is None else f"{it:.3f}" for it in errors)]

    titles = ["expected calibration error", "scenes", "before", "after", "across halves"]
    return (
        f"{table(titles, [row(target) for target in result['targets']])}\n"
        f"{result['model']} is calibrated. On other scenes like these, expect the error across halves."
    )


def describe_attention(result: dict[str, Any]) -> str:
    rows = [
        [title, str(result[key]["tokens"]), percent(result[key]["share"])]
        for key, title in (("own_tile", "describe a tile"), ("own_tile_of_change", "mark something"))
    ]
    layers = [[str(number), *map(percent, heads)] for number, heads in enumerate(result["own_tile_by_head"] or (), 1)]
    by_head = table(["layer \\ head", *map(str, range(1, len(layers[0])))], layers) + "\n" if layers else ""
    return (
        f"{table(['tokens that', 'count', 'peak in their own tile, %'], rows)}\n{by_head}"
        f"{result['windows']} window(s); chance is {result['chance']:.2%}. The page is {result['page']}."
    )


def describe_sweep(result: dict[str, Any]) -> str:
    columns = {"precision": "precision", "recall": "recall", "f1": "F1", "oracle_f1": "oracle F1"}
    columns |= {"normalised_f1": "normalised", "valid_share": "valid"}
    rows = [
        [
            *row["values"].values(),
            *(percent(row[key]) for key in columns),
            "-" if row["reranker"] is None else f"{row['reranker']:.2f}",
        ]
        for row in result["rows"]
    ]
    return (
        f"{table([*result['keys'], *columns.values(), 'reranker'], rows)}\n"
        f"{_describe_settings(result)}"
        f"Accumulated on the split {result['split']}. The table is {result['table']}, and the plot {result['plot']}."
    )


def _describe_settings(result: dict[str, Any]) -> str:
    if not (settings := result["settings_compared"]):
        return ""
    titles = {"precision": "precision", "recall": "recall", "f1": "F1", "normalised_f1": "normalised"}
    titles |= {"changed_reward": "R_q on change", "tokens": "tokens"}
    if any(row["reranker"] is not None for row in result["rows"]):
        titles |= {"changed_agreement": "agreement", "reranker": "reranker"}

    def cell(setting: dict[str, Any], key: str) -> str:
        scale = 1 if key in ("tokens", "reranker") else 100
        deviation, difference, ends = setting["deviation"], setting["difference"], setting["intervals"]
        text = f"{scale * setting['mean'][key]:.2f}" + (f" ± {scale * deviation[key]:.2f}" if deviation else "")
        text += f", {scale * difference[key]:+.2f}" if difference else ""
        return text + (" ({:+.2f} to {:+.2f})".format(*(scale * end for end in ends[key])) if ends else "")

    names = [",".join(setting["values"].values()) or "all" for setting in settings]
    rows = [[title, *(cell(setting, key) for setting in settings)] for key, title in titles.items()]
    return (
        f"\n{table(['', *names], rows)}\nThe mean over {settings[0]['seeds']} seed(s) and its standard deviation; "
        "then the difference from the first column, and its paired 95% interval.\n"
    )
