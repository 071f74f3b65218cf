"""`imagestore show`."""

from typing import Any

import click

from imagestore._base.errors import PathExistsError
from imagestore._cli.options import follow_links_option, ids_option, overwrite_option, parse_ids, region_option
from imagestore._storage.paths import local_path
from imagestore._store import ImageStore


def _parse_channels(ctx: click.Context, param: click.Parameter, text: str | None) -> list[int] | None:
    try:
        return None if text is None else [int(word) for word in text.split(",")]
    except ValueError:
        raise click.BadParameter(f"{text!r} does not name channels. Write one or three, as in 2,1,0.") from None


def _parse_contrast(ctx: click.Context, param: click.Parameter, text: str) -> str | tuple[float, float]:
    if text in ("auto", "shared", "labels"):
        return text
    try:
        black, white = map(float, text.split(":"))
    except ValueError:
        raise click.BadParameter(f"{text!r} is not auto, shared, labels or BLACK:WHITE, as in 0:4095.") from None
    return black, white


@click.command()
@click.argument("store")
@click.argument("output")
@ids_option
@click.option("--sample", type=click.IntRange(1), metavar="N", help="Show N images chosen at random.")
@click.option("--seed", type=click.IntRange(0), help="Makes --sample choose the same images each time.")
@region_option()
@click.option("--crop", is_flag=True, help="Show the region alone, instead of drawing it on the whole image.")
@click.option("--caption", metavar="COLUMN", multiple=True, help="Write this column under each id. May be repeated.")
@click.option("--field", metavar="FIELD", help="Show this field instead of the images.")
@click.option("--mask", metavar="FIELD", help="Lay this field over the images.")
@click.option("--boxes", metavar="COLUMN", help="Draw the boxes of this box column, with their labels.")
@click.option(
    "--channels", metavar="R,G,B", callback=_parse_channels, help="Show one channel, or three: 2,1,0 for BGR."
)
@click.option("--contrast", default="auto", callback=_parse_contrast, help="auto, shared, labels, or BLACK:WHITE.")
@click.option("--size", type=int, default=128, show_default=True, help="The side of a thumbnail, in pixels.")
@click.option("--per-row", type=int, help="How many thumbnails make a row.")
@overwrite_option
@follow_links_option
def show(
    store: str,
    output: str,
    ids: tuple[str, ...],
    sample: int | None,
    seed: int | None,
    caption: tuple[str, ...],
    field: str | None,
    overwrite: bool,
    follow_links: bool,
    **appearance: Any,
) -> None:
    """Draw a contact sheet of STORE as the PNG file OUTPUT.

    Without --ids or --sample, the sheet has all of up to 100 images, and otherwise the first 32.

    \b
    Example:
      imagestore show photos.zarr sheet.png --sample 32 --caption label
      imagestore show photos.zarr crops.png --ids 0:16 --region 0:50,0:50 --crop
    """
    if appearance["crop"] and appearance["region"] is None:
        raise click.UsageError("--crop needs a region, as in --region 0:50,0:50.")
    if seed is not None and sample is None:
        raise click.UsageError("--seed needs --sample, as in --sample 32 --seed 0.")
    path = local_path(output)
    if path.exists() and not overwrite:
        raise PathExistsError(f"{path} exists, so it is left alone. Choose a new path, or pass --overwrite.")
    with ImageStore.open(store, follow_links=follow_links) as opened:
        view = opened if field is None else opened.field(field)
        wanted = parse_ids(view, ids) if ids else None
        if sample is not None:
            wanted = (view if wanted is None else view.select(wanted)).sample(sample, seed=seed).ids
        sheet = view.show(wanted, caption=caption or None, **appearance)
    sheet.save(path)
    click.echo(f"Wrote {path}")
