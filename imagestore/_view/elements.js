// The small elements that the explorer is made of: icons, buttons, menus, text boxes and legends.

const ICONS = {
  first: "M11 4 7 8l4 4M4.5 4v8",
  previous: "M10 4 6 8l4 4",
  next: "m6 4 4 4-4 4",
  last: "m5 4 4 4-4 4M11.5 4v8",
  close: "m4.5 4.5 7 7m0-7-7 7",
  tick: "m4 8.5 2.7 2.7L12 5.5",
  up: "M8 13V3M4 7l4-4 4 4",
  down: "M8 3v10M4 9l4 4 4-4",
  filter: "M2.5 4h11M4.5 8h7M6.5 12h3",
  copy: "M6 6h7v7H6zM3 10V3h7",
};

/** Make an element of the class `ims-name`. Children that are false or empty are left out. */
function h(tag, name, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  if (name) element.className = `ims-${name}`;
  // JupyterLab takes keys as its shortcuts, such as `d d` to delete the cell, unless the focused element itself says no.
  if (element.matches("button, input, select, [tabindex]")) element.dataset.lmSuppressShortcuts = "true";
  element.append(...children.flat().filter(Boolean));
  return element;
}

function icon(name) {
  const [svg, path] = ["svg", "path"].map((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag));
  svg.setAttribute("viewBox", "0 0 16 16");
  path.setAttribute("d", ICONS[name]);
  svg.append(path);
  return svg;
}

const button = (text, onclick, more = {}) => h("button", "button", { type: "button", onclick, ...more }, text);
const iconButton = (name, title, onclick, more = {}) => button(icon(name), onclick, { title, ariaLabel: title, ...more });
const faint = (text) => h("span", "faint", {}, text);
const spacer = () => h("span", "spacer");
const formatNumber = (value) => value.toLocaleString("en-US");
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

/** A drop-down of [text, value] pairs. */
function menu(ariaLabel, choices, current, choose) {
  const select = h("select", "", { ariaLabel }, choices.map(([text]) => h("option", "", {}, text)));
  select.selectedIndex = Math.max(choices.findIndex(([, value]) => JSON.stringify(value) === JSON.stringify(current)), 0);
  select.onchange = () => choose(choices[select.selectedIndex][1]);
  return select;
}

const labelledMenu = (text, ...rest) => h("label", "labelled", {}, faint(text), menu(text, ...rest));

function textBox(ariaLabel, properties, submit) {
  const input = h("input", "", { ariaLabel, spellcheck: false, autocomplete: "off", ...properties });
  // A handler that returns false cancels the key press, so this one must return nothing.
  input.onkeydown = (event) => {
    if (event.key === "Enter") submit(input.value);
  };
  return input;
}

function legend(entries) {
  const swatch = (colour) => colour && h("i", "swatch", { style: `background:${colour}` });
  return h("span", "legend", {}, entries.map(([text, colour]) => h("span", "", {}, swatch(colour), text)));
}
