// The validation CER against time, as SVG.
import { formatPercent, formatTime } from "./dom.js";

const [WIDTH, HEIGHT, LEFT, TOP, BOTTOM] = [480, 150, 48, 10, 22];

function createShape(tag, attributes, text = "") {
  const shape = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) shape.setAttribute(name, value);
  shape.textContent = text;
  return shape;
}

// Each of `points` is `[elapsedSeconds, cer]`.
export function drawLearningCurve(svg, points) {
  const maxSeconds = Math.max(1, points.at(-1)[0]);
  const maxRate = Math.max(0.02, Math.ceil(50 * Math.max(...points.map(([, rate]) => rate))) / 50);
  const getX = (seconds) => LEFT + ((WIDTH - LEFT - 8) * seconds) / maxSeconds;
  const getY = (rate) => TOP + (HEIGHT - TOP - BOTTOM) * (1 - rate / maxRate);
  const coordinates = points.map(([seconds, rate]) => [getX(seconds), getY(rate)]);
  const gridLines = [0, maxRate / 2, maxRate].flatMap((rate) => [
    createShape("line", { x1: LEFT, x2: WIDTH, y1: getY(rate), y2: getY(rate) }),
    createShape("text", { x: LEFT - 6, y: getY(rate) + 4, "text-anchor": "end" }, `${Math.round(100 * rate)}%`),
  ]);
  svg.setAttribute("viewBox", `0 0 ${WIDTH} ${HEIGHT}`);
  svg.ariaLabel = `Learning curve, from ${formatPercent(points[0][1])} to ${formatPercent(points.at(-1)[1])}`;
  svg.replaceChildren(
    ...gridLines,
    createShape("text", { x: LEFT, y: HEIGHT - 4 }, "0:00"),
    createShape("text", { x: WIDTH, y: HEIGHT - 4, "text-anchor": "end" }, formatTime(maxSeconds)),
    createShape("polyline", { points: coordinates.join(" ") }),
    ...coordinates.map(([cx, cy]) => createShape("circle", { cx, cy, r: 3 })),
  );
}
