// Draws how each line's length has changed since the page was opened.

const MOST_SAMPLES = 150;
// The direction is that of the newest sample from the mean of so many before it.
const RECENT_SAMPLES = 5;
const [WIDTH, HEIGHT, MARGIN] = [100, 28, 2];

let histories = new Map();

function draw(chart, samples) {
  const [least, most] = [Math.min(...samples), Math.max(...samples)];
  // A long line that changes a little still shows its direction, but not as a cliff.
  const range = Math.max(most - least, most / 10, 1);
  const floor = Math.max(0, (least + most - range) / 2);
  const points = samples.map((value, index) => {
    const x = (WIDTH * index) / (samples.length - 1);
    return `${x},${HEIGHT - MARGIN - ((HEIGHT - 2 * MARGIN) * (value - floor)) / range}`;
  });
  const recent = samples.slice(-RECENT_SAMPLES - 1, -1);
  const change = samples.at(-1) - recent.reduce((sum, value) => sum + value) / recent.length;
  const direction = change > 0 ? "growing" : change < 0 ? "shrinking" : "steady";
  chart.querySelector("polyline").setAttribute("points", points.join(" "));
  chart.querySelector("polygon").setAttribute("points", `0,${HEIGHT} ${points.join(" ")} ${WIDTH},${HEIGHT}`);
  chart.setAttribute("aria-label", `Trend: ${direction}`);
  chart.classList.add(direction);
}

export function drawTrends(root) {
  const earlier = histories;
  histories = new Map();
  for (const chart of root.querySelectorAll("[data-trend]")) {
    const [name, value] = [chart.dataset.trend, Number(chart.dataset.value)];
    const samples = [...(earlier.get(name) ?? [value]), value].slice(-MOST_SAMPLES);
    histories.set(name, samples);
    draw(chart, samples);
  }
}
