// Going between an image's pixels and its picture on the screen, for boxes and for the pointer. It uses elements.js.

/** Put the outline of a box, [top, left, height, width] in image pixels, on a card's picture. */
function drawBox(picture, box) {
  const outline = picture.querySelector(".ims-box");
  outline.hidden = !box;
  if (!box) return;
  const [top, left, height, width] = picture.card.window;
  position(outline, [(box[0] - top) / height, (box[1] - left) / width, box[2] / height, box[3] / width]);
}

/** Place an element on a picture, at [top, left, height, width] as fractions of it. */
function position(element, fractions) {
  ["top", "left", "height", "width"].forEach((side, i) => (element.style[side] = `${100 * fractions[i]}%`));
}

/** One box of a box column, with its label. */
function labelledOutline([top, left, height, width, label, colour]) {
  const outline = h("div", "outline", { style: `--ims-colour:${colour}` }, label && h("span", "", {}, label));
  const [y, x] = [Math.max(top, -0.01), Math.max(left, -0.01)]; // This keeps the label on the picture.
  position(outline, [y, x, top + height - y, left + width - x]);
  return outline;
}

/** The [y, x] of a pointer event in image pixels, with fractions. Outside the picture, it is the nearest point. */
function pointAt(picture, event) {
  const [top, left, height, width] = picture.card.window;
  const bounds = picture.getBoundingClientRect();
  return [
    top + clamp((event.clientY - bounds.top) / bounds.height, 0, 1) * height,
    left + clamp((event.clientX - bounds.left) / bounds.width, 0, 1) * width,
  ];
}

/** The whole pixels between two pointer events, kept inside the image. Null if there are none. */
function boxBetween(picture, start, end) {
  const [from, to] = [pointAt(picture, start), pointAt(picture, end)];
  const [ys, xs] = picture.card.size.map((side, i) => [
    clamp(Math.floor(Math.min(from[i], to[i])), 0, side),
    clamp(Math.ceil(Math.max(from[i], to[i])), 0, side),
  ]);
  const box = [ys[0], xs[0], ys[1] - ys[0], xs[1] - xs[0]];
  return box[2] > 0 && box[3] > 0 ? box : null;
}
