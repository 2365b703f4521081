// One zone's nodes on a canvas. An element for each would be too slow at 15,000.

import { html } from "./dom.js";
import { looks } from "./looks.js";

const mostNamed = 60;
const mapHeight = 420; // aimed at

// A Pen is the size of cells, and a picture of each look in that size and the current theme.
export class Pen {
  constructor(element, width, nodes) {
    const style = getComputedStyle(element);
    this.named = nodes <= mostNamed;
    this.height = this.named ? 30 : Math.max(8, Math.min(Math.floor(Math.sqrt((width * mapHeight) / nodes)), 22));
    this.columns = Math.max(1, Math.floor(width / (this.named ? 210 : this.height)));
    this.width = this.named ? Math.floor(width / this.columns) : this.height;
    this.ratio = devicePixelRatio;
    this.font = `${13 * this.ratio}px ${style.fontFamily}`;
    this.ink = style.color;
    this.colours = looks.map(({ id }) => style.getPropertyValue(`--${id}`));
    this.sprites = looks.map((look, i) => this.#sprite(look, this.colours[i]));
    this.signature = [this.columns, this.width, this.height, this.ratio, this.colours].join();
  }

  // pixels rounds, because a picture drawn between pixels is blurred.
  pixels(length) {
    return Math.round(length * this.ratio);
  }

  #sprite(look, colour) {
    const side = Math.floor(this.height * this.ratio);
    const margin = this.named ? side / 4 : Math.floor(side / 12);
    const sprite = new OffscreenCanvas(side, side);
    const context = sprite.getContext("2d");
    context.translate(margin, margin);
    context.scale((side - 2 * margin) / 10, (side - 2 * margin) / 10);
    context.fillStyle = colour;
    context.globalAlpha = look.gravity > 0 || this.named ? 1 : 0.55;
    context.fill(new Path2D(look.shape), "evenodd");
    return sprite;
  }
}

export class Grid {
  canvas = html("canvas", { "aria-hidden": true });
  #signature;
  #drawn = [];

  // draw repaints only the cells that have changed.
  draw(nodes, pen) {
    const context = this.canvas.getContext("2d");
    const rows = Math.ceil(nodes.length / pen.columns);
    if (this.#signature !== pen.signature || this.#drawn.length !== nodes.length) {
      [this.#signature, this.#drawn] = [pen.signature, []];
      Object.assign(this.canvas, { width: pen.pixels(pen.columns * pen.width), height: pen.pixels(rows * pen.height) });
      Object.assign(this.canvas.style, { width: `${pen.columns * pen.width}px`, height: `${rows * pen.height}px` });
      Object.assign(context, { font: pen.font, fillStyle: pen.ink, textBaseline: "middle" });
    }
    const short = pen.named && shortener(nodes.map(({ name }) => name));
    nodes.forEach((node, i) => {
      const old = this.#drawn[i];
      if (old?.look === node.look && old.selected === node.selected && (!pen.named || old.name === node.name)) return;
      const [column, row] = [i % pen.columns, Math.floor(i / pen.columns)];
      const [x, y] = [pen.pixels(column * pen.width), pen.pixels(row * pen.height)];
      const [width, height] = [pen.pixels((column + 1) * pen.width) - x, pen.pixels((row + 1) * pen.height) - y];
      if (old) context.clearRect(x, y, width, height);
      context.globalAlpha = node.selected ? 1 : 0.18;
      context.drawImage(pen.sprites[looks.indexOf(node.look)], x, y);
      if (pen.named) context.fillText(fit(context, node.name, short, width - 1.2 * height), x + height, y + height / 2);
    });
    this.#drawn = nodes;
  }
}

// shortener returns a function that cuts off an ending which tells none of the names apart: their domain, or else what they all share.
function shortener(names) {
  const host = (name) => name.split(".")[0];
  if (names.some((name) => name.includes(".")) && new Set(names.map(host)).size === names.length) return host;
  let shared = 0;
  while (names.length > 1 && names.every((name) => name.length > shared + 1 && name.at(-shared - 1) === names[0].at(-shared - 1))) shared++;
  const ending = names[0].slice(names[0].length - shared).match(/[-.].*/)?.[0] ?? "";
  return (name) => name.slice(0, name.length - ending.length);
}

// fit drops that ending first, and then shortens a name from the front.
function fit(context, name, short, width) {
  const fits = (text) => context.measureText(text).width <= width;
  if (fits(name)) return name;
  const kept = short(name) === name ? name : `${short(name)}…`;
  let text = kept;
  for (let cut = 1; cut < kept.length && !fits(text); cut++) text = `…${kept.slice(cut)}`;
  return text;
}
