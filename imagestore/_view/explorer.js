// The explorer's front end. It draws the page that Python sends, and asks Python for every change.
// Ids, captions and column names only ever become text nodes or attribute values. Ids stay strings.
// explorer.py puts elements.js and pictures.js before this file, and the three make one module.

const DRAG_PIXELS = 5; // A shorter move counts as a click.
const PATIENCE_MS = 4000;
const NO_ANSWER = "Python has not answered. If a cell is running, wait for it. If the kernel was restarted, run this cell again.";
const BACKGROUND_REQUESTS = ["sync", "pixel"]; // The user did not ask for these, so they show no busy bar.
const KEYS = ["ArrowLeft", "ArrowRight", "Escape", "x"];

class Explorer {
  constructor(model) {
    this.model = model;
    this.waiting = new Map();
    this.parts = Object.fromEntries(
      ["top", "tools", "filters", "region", "message", "grid", "large", "key", "bottom"].map((name) => [name, h("div", name)]),
    );
    const { top, tools, filters, region, message, grid, large, key, bottom } = this.parts;
    this.body = h("div", "body", {}, grid, large);
    this.readout = h("div", "readout");
    this.root = h("div", "explorer", { tabIndex: -1 }, top, tools, filters, message, this.body, region, key, bottom, this.readout);
    this.root.classList.add("tex2jax_ignore", "mathjax_ignore");
    this.root.onkeydown = (event) => this.handleKey(event);
    this.root.onpointerenter = () => this.waiting.size || this.ask("sync");
    this.jump = textBox("Go to id", { placeholder: "Go to id", size: 14 }, (text) => this.jumpTo(text));
    message.role = "alert";
  }

  get page() {
    return this.model.get("_page");
  }

  /** Send a request. The promise gives its result. On a failure, the error is shown and the promise never settles. */
  ask(name, ...values) {
    const ticket = Math.random().toString(36); // It is random because several views may share one model.
    if (!BACKGROUND_REQUESTS.includes(name)) {
      this.showMessage("");
      this.root.ariaBusy = "true";
      this.patience ??= setTimeout(() => this.stopWaiting(NO_ANSWER), PATIENCE_MS);
    }
    return new Promise((resolve) => {
      this.waiting.set(ticket, { name, resolve });
      try {
        this.model.send({ ticket, action: name, arguments: values });
      } catch {
        this.stopWaiting(NO_ANSWER); // JupyterLab throws once it knows that the widget's kernel has gone.
      }
    });
  }

  handleReply({ ticket, result, error }) {
    const request = this.waiting.get(ticket);
    if (!this.waiting.delete(ticket)) return;
    if (![...this.waiting.values()].some(({ name }) => !BACKGROUND_REQUESTS.includes(name))) this.stopWaiting();
    if (!error) request.resolve(result);
    else if (request.name !== "pixel") this.showMessage(error);
  }

  /** Take the busy bar away, and give the reason if there was no reply. */
  stopWaiting(reason = "") {
    clearTimeout(this.patience);
    this.patience = undefined;
    this.root.ariaBusy = "false";
    if (reason || this.parts.message.textContent === NO_ANSWER) this.showMessage(reason);
  }

  /** Show the position and value under the pointer. Only one request is under way, and the last point always gets one. */
  async showPixel(point) {
    this.point = point;
    if (!point) this.readout.textContent = "";
    if (!point || [...this.waiting.values()].some(({ name }) => name === "pixel")) return;
    const text = await this.ask("pixel", ...point);
    if (this.point) this.readout.textContent = text;
    if (`${this.point}` !== `${point}`) this.showPixel(this.point);
  }

  hover(picture, event) {
    const { id, size } = picture.card;
    const point = pointAt(picture, event).map(Math.floor);
    const bounds = this.root.getBoundingClientRect();
    const [y, x] = [event.clientY - bounds.top, event.clientX - bounds.left];
    // The nearer the pointer is to the right edge, the more of the readout lies to its left.
    Object.assign(this.readout.style, { top: `${y - 34}px`, left: `${x}px`, translate: `${(-100 * x) / bounds.width}%` });
    this.showPixel(point.every((at, i) => at >= 0 && at < size[i]) ? [id, ...point] : null);
  }

  showMessage(text) {
    this.parts.message.textContent = text;
  }

  /** Redraw one part. The control that had the focus gets it back. */
  fill(name, ...children) {
    const part = this.parts[name];
    const active = part.getRootNode().activeElement;
    const focused = part.contains(active);
    part.replaceChildren(...children.flat().filter(Boolean));
    if (!focused) return;
    const same = (control) => control.ariaLabel && control.ariaLabel === active.ariaLabel && !control.disabled;
    ([...part.querySelectorAll("button, input, select")].find(same) ?? this.root).focus({ preventScroll: true });
  }

  handleKey(event) {
    const controlsWithOwnKeys = this.enlargedId === undefined ? "input, select" : "input";
    if (event.target.matches(controlsWithOwnKeys) || event.ctrlKey || event.metaKey || event.altKey) return;
    if (!KEYS.includes(event.key)) return;
    this.ask("key", event.key);
    event.preventDefault();
    event.stopPropagation();
  }

  async jumpTo(text) {
    const id = await this.ask("jump", text);
    const found = this.cardOf(id);
    this.parts.grid.querySelector(".ims-found")?.classList.remove("ims-found");
    found?.classList.add("ims-found");
    found?.scrollIntoView({ block: "nearest" });
  }

  cardOf(id) {
    return [...this.parts.grid.children].find((element) => element.card?.id === id);
  }

  async copy(text, control) {
    try {
      await navigator.clipboard.writeText(text);
      control.firstChild.replaceWith(icon("tick"));
      setTimeout(() => control.firstChild.replaceWith(icon("copy")), 1200);
    } catch {
      this.showMessage(`The browser would not copy it. Copy it from here: ${text}`);
    }
  }

  /** Tick or untick a card. With Shift, do so to all the cards from the one that was toggled last. */
  toggle(card, event) {
    const ids = this.page.cards.map(({ id }) => id);
    const ends = [ids.indexOf(event.shiftKey ? this.anchor : card.id), ids.indexOf(card.id)].filter((at) => at >= 0);
    this.anchor = card.id;
    this.ask("toggle", card.id, ids.slice(Math.min(...ends), Math.max(...ends) + 1));
  }

  draw() {
    const { cards, slot } = this.page;
    this.drawTools();
    this.drawFilters();
    this.drawRegion();
    this.root.style.setProperty("--ims-slot-aspect", `${slot[0]} / ${slot[1]}`);
    const nothing = h("p", "nothing", {}, this.page.filters.length ? "No image passes these filters." : "No images yet.");
    this.fill("grid", cards.length ? cards.map((card) => this.card(card)) : nothing);
    this.fitColumns();
    this.drawLarge();
    this.showStartOfNewPage();
  }

  /** The pager of a tall page lies far below its start, and a shorter page may end above the window. */
  showStartOfNewPage() {
    const isNew = this.page.page !== this.drawnPage;
    this.drawnPage = this.page.page;
    if (!isNew || !this.root.matches(":focus-within")) return;
    const { top, bottom } = this.body.getBoundingClientRect();
    if (top < -innerHeight / 2 || bottom < innerHeight / 4) this.body.scrollIntoView({ block: "start" });
  }

  /** Choose how many cards make a row, preferring a count that fills the last one. */
  fitColumns() {
    const { slot, page_size: size } = this.page;
    const ideal = Math.max(this.body.clientWidth / (slot[0] + 14), 1);
    const near = [0, -1, 1].map((by) => Math.round(ideal) + by).filter((count) => Math.abs(count - ideal) <= ideal / 4);
    this.root.style.setProperty("--ims-columns", near.find((count) => size % count === 0) ?? Math.round(ideal));
  }

  drawTools() {
    const { title, image_type: imageType, columns, fields, field, mask, captions, sort, descending } = this.page;
    const names = (some) => some.map(({ name }) => [name, name]);
    const captionSets = [[], ...(captions.length > 1 ? [captions] : []), ...columns.slice(1).map(({ name }) => [name])];
    const captionChoices = captionSets.map((set) => [set.join(", ") || "none", set]);
    const layers = fields.flatMap((name) => [
      [name, [name, null]],
      ...fields.filter((over) => over !== name && over !== "image").map((over) => [`${name} + ${over}`, [name, over]]),
    ]);
    const boxChoices = [["none", null], ...this.page.box_columns.map((name) => [name, name])];
    this.fill("top", h("b", "title", {}, title), faint(imageType), spacer(), this.jump);
    this.fill(
      "tools",
      button([icon("filter"), "Filter"], () => this.editFilter(), { ariaLabel: "Filter" }),
      this.page.filters.map((filter, i) => this.filterChip(filter, i)),
      spacer(),
      labelledMenu("Sort", [["as stored", null], ...names(columns.filter((column) => column.sortable))], sort, (name) =>
        this.ask("sort", name, descending),
      ),
      sort !== null && iconButton(descending ? "down" : "up", "Reverse the order", () => this.ask("sort", sort, !descending)),
      columns.length > 1 && labelledMenu("Caption", captionChoices, captions, (set) => this.ask("caption", set)),
      fields.length > 1 && labelledMenu("Show", layers, [field, mask], (layer) => this.ask("layer", ...layer)),
      boxChoices.length > 1 && labelledMenu("Box column", boxChoices, this.page.boxes, (name) => this.ask("boxes", name)),
      this.contrastControl(),
    );
  }

  contrastControl() {
    const { contrast } = this.page;
    const range = Array.isArray(contrast) ? contrast : null;
    const choices = [...["auto", "shared", "labels"].map((name) => [name, name]), ["range", range ?? [0, 255]]];
    const submit = () => {
      const values = ends.map(({ value }) => (value.trim() ? Number(value) : NaN));
      if (values.every(Number.isFinite) && values[0] !== values[1]) this.ask("contrast", values);
      else this.showMessage("Type two different numbers: the values that become black and white.");
    };
    const ends = range ? ["Black", "White"].map((name, i) => textBox(name, { title: name, value: range[i], size: 5 }, submit)) : [];
    return h("span", "labelled", {}, labelledMenu("Contrast", choices, contrast, (value) => this.ask("contrast", value)), ends);
  }

  filterChip([column, operator, value], i) {
    const remove = () => this.ask("filter", this.page.filters.filter((_, other) => other !== i));
    const text = h("span", "", {}, `${column} ${operator} ${value}`);
    return h("span", "chip", {}, text, iconButton("close", "Remove filter", remove));
  }

  editFilter() {
    const { columns, captions } = this.page;
    const column = columns.find(({ name }) => name === captions[0]) ?? columns[0];
    this.draft = this.draft ? undefined : { column, operator: column.operators[0], value: "" };
    this.drawFilters();
    this.parts.filters.querySelector("input")?.focus();
  }

  drawFilters() {
    const draft = this.draft;
    if (!draft) return this.fill("filters");
    const change = (changes) => {
      Object.assign(draft, changes);
      this.drawFilters();
    };
    const needsValue = !draft.operator.startsWith("is ");
    const apply = async () => {
      await this.ask("filter", [...this.page.filters, [draft.column.name, draft.operator, needsValue ? draft.value : ""]]);
      this.draft = undefined;
      this.drawFilters();
    };
    const oninput = (event) => (draft.value = event.target.value);
    this.fill(
      "filters",
      faint("Keep images whose"),
      menu("Column", this.page.columns.map((column) => [column.name, column]), draft.column, (column) =>
        change({ column, operator: column.operators[0] }),
      ),
      menu("Test", draft.column.operators.map((name) => [name, name]), draft.operator, (operator) => change({ operator })),
      needsValue && textBox("Value", { placeholder: "value", value: draft.value, oninput }, apply),
      h("button", "primary", { type: "button", onclick: apply }, "Apply"),
      iconButton("close", "Cancel", () => this.editFilter()),
    );
  }

  drawRegion() {
    const { region, crop } = this.page;
    if (!region) return this.fill("region");
    const mode = (text, on) => button(text, () => this.ask("crop", on), { ariaPressed: `${on === crop}` });
    const copy = button([icon("copy"), "Copy"], () => this.copy(region, copy), { ariaLabel: "Copy the region" });
    this.fill(
      "region",
      h("span", "modes", {}, mode("Boxes", false), mode("Crops", true)),
      h("code", "code", {}, region),
      copy,
      spacer(),
      iconButton("close", "Remove the box", () => this.ask("box", null)),
    );
  }

  slot(card, click) {
    if (card.error) return h("div", "slot", { onclick: click }, h("span", "unreadable", { title: card.error }, card.error));
    const image = h("img", "", { src: card.src, alt: card.name, draggable: false });
    image.onload = () => image.classList.toggle("ims-sharp", 1.5 * image.naturalWidth <= (image.clientWidth || card.drawn[0]));
    const picture = h("div", "picture", { card }, image, card.outlines.map(labelledOutline), h("div", "box"));
    picture.addEventListener("pointermove", (event) => this.hover(picture, event));
    picture.addEventListener("pointerleave", () => this.showPixel(null));
    picture.style.setProperty("--ims-aspect", card.drawn[0] / card.drawn[1]);
    drawBox(picture, card.box);
    return h("div", "slot", { onpointerdown: (start) => this.drag(picture, start, click) }, picture);
  }

  /** Follow a press on a picture: a drag draws the same box on every card, and anything less is a click. */
  drag(picture, start, click) {
    if (start.button !== 0) return;
    start.preventDefault();
    this.root.focus({ preventScroll: true });
    picture.setPointerCapture(start.pointerId);
    const all = [...this.root.querySelectorAll(".ims-picture")];
    let moved = false;
    picture.onpointermove = (event) => {
      moved ||= Math.hypot(event.clientX - start.clientX, event.clientY - start.clientY) > DRAG_PIXELS;
      const box = boxBetween(picture, start, event);
      if (moved) all.forEach((other) => drawBox(other, box));
    };
    picture.onpointerup = picture.onpointercancel = (event) => {
      picture.onpointermove = picture.onpointerup = picture.onpointercancel = null;
      const box = moved && event.type === "pointerup" && boxBetween(picture, start, event);
      if (box) return this.ask("box", box);
      all.forEach((other) => drawBox(other, other.card.box));
      if (!moved && event.type === "pointerup") click?.(event);
    };
  }

  /** The circle that selects a card. A drag may start on it if it lies over a picture, because corners are common crops. */
  tick(card, picture) {
    const toggle = (event) => this.toggle(card, event);
    const tick = h("button", "tick", { type: "button", role: "checkbox", ariaLabel: `Select ${card.name}`, card }, icon("tick"));
    if (picture) tick.onpointerdown = (start) => this.drag(picture, start, toggle);
    tick.onclick = (event) => (!picture || !event.detail) && toggle(event); // A click by keyboard has no detail.
    return tick;
  }

  card(card) {
    const enlarge = () => {
      this.root.focus({ preventScroll: true }); // The card is about to be hidden, and would take the focus with it.
      this.ask("enlarge", card.id);
    };
    const click = (event) => (event.shiftKey || event.ctrlKey || event.metaKey ? this.toggle(card, event) : enlarge());
    const needsName = (text) => card.values.length > 1 || /^[-\d]/.test(text); // A bare number could be taken for an id.
    const values = card.values.map(([name, text]) =>
      h("span", "value", { title: `${name}: ${text}` }, needsName(text) && faint(`${name} `), text),
    );
    const name = h("button", "name", { type: "button", title: card.name, onclick: enlarge }, h("bdi", "", {}, card.name));
    const slot = this.slot(card, click);
    const tick = this.tick(card, slot.querySelector(".ims-picture"));
    return h("div", "card", { card }, slot, tick, h("div", "caption", {}, name, values));
  }

  drawLarge() {
    const card = this.model.get("_enlarged");
    const previousId = this.enlargedId;
    this.enlargedId = card?.id;
    this.root.classList.toggle("ims-enlarged", Boolean(card));
    this.showPixel(null);
    if (!card) this.fill("large");
    else {
      const { count } = this.page;
      const values = card.values.flatMap(([name, text]) => [h("dt", "", {}, name), h("dd", "", {}, text)]);
      const navigation = h(
        "div",
        "bar",
        {},
        iconButton("previous", "Previous image", () => this.ask("move_enlarged", -1), { disabled: !card.ordinal }),
        iconButton("next", "Next image", () => this.ask("move_enlarged", 1), { disabled: card.ordinal === count - 1 }),
        faint(`${formatNumber(card.ordinal + 1)} of ${formatNumber(count)}`),
        spacer(),
        iconButton("close", "Back to the page", () => this.ask("enlarge", null)),
      );
      const title = h("div", "bar", {}, this.tick(card), h("b", "title", {}, card.name));
      const facts = h("div", "facts", {}, navigation, title, faint(card.image_type), h("dl", "", {}, values), legend(card.legend));
      this.fill("large", this.slot(card), facts);
    }
    this.fill("key", !card && this.page.legend.length > 0 && legend(this.page.legend));
    this.drawBottom();
    // The page may be far taller than the enlarged image, so going between them moves what the user was looking at.
    if (card && previousId === undefined) this.body.scrollIntoView({ block: "nearest" });
    if (!card && previousId !== undefined && this.root.matches(":focus-within")) {
      requestAnimationFrame(() => this.cardOf(previousId)?.scrollIntoView({ block: "nearest" }));
    }
  }

  drawBottom() {
    const { cards, page } = this.page;
    const { count, ids } = this.model.get("_ticks");
    for (const tick of this.root.querySelectorAll(".ims-tick")) tick.ariaChecked = `${ids.includes(tick.card.id)}`;
    const last = Math.max(Math.ceil(this.page.count / this.page.page_size) - 1, 0);
    const pageCount = formatNumber(last + 1);
    const go = (target) => this.ask("page", clamp(target, 0, last));
    const goToText = (text) => {
      if (/^\s*[\d,]*\d\s*$/.test(text)) go(text.replaceAll(",", "") - 1);
      else this.showMessage("Type a page number.");
    };
    const copy = iconButton("copy", "Copy the selected ids", async () => this.copy(await this.ask("selected_code"), copy));
    const none = iconButton("close", "Select none", () => this.ask("select_none"));
    const all = () => this.ask("select", cards.map(({ id }) => id), true);
    const untickHidden = iconButton("close", "Untick those not on this page", () => this.ask("untick_hidden"));
    const hidden = h("span", "chip", {}, h("span", "", {}, `${formatNumber(count - ids.length)} of them not on this page`), untickHidden);
    hidden.classList.add("ims-warning");
    const hint = faint(this.model.get("_enlarged") ? "← and → step, x selects, Esc goes back" : "Click to enlarge, drag to crop");
    this.fill(
      "bottom",
      button("Select page", all, { ariaLabel: "Select page", disabled: ids.length === cards.length }),
      count > 0 && h("span", "chip", {}, h("span", "", {}, `${formatNumber(count)} selected`), copy, none),
      count > ids.length && hidden,
      !count && cards.length > 0 && hint,
      spacer(),
      h(
        "span",
        "pager",
        {},
        iconButton("first", "First page", () => go(0), { disabled: !page }),
        iconButton("previous", "Previous page", () => this.ask("move_page", -1), { disabled: !page }),
        textBox("Page", { value: formatNumber(page + 1), size: pageCount.length + 1, inputMode: "numeric" }, goToText),
        faint(`of ${pageCount}`),
        iconButton("next", "Next page", () => this.ask("move_page", 1), { disabled: page === last }),
        iconButton("last", "Last page", () => go(last), { disabled: page === last }),
      ),
    );
  }
}

function render({ model, el }) {
  const explorer = new Explorer(model);
  model.on("change:_page", () => explorer.draw());
  model.on("change:_enlarged", () => explorer.drawLarge());
  model.on("change:_ticks", () => explorer.drawBottom());
  model.on("msg:custom", (reply) => explorer.handleReply(reply));
  el.append(explorer.root);
  explorer.draw();
  const resized = new ResizeObserver(() => requestAnimationFrame(() => explorer.fitColumns()));
  resized.observe(explorer.root);
  return () => resized.disconnect();
}

export default { render };
