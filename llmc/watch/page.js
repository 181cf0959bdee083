// Draws the runs that page.cpp put in the page. Their names, settings and samples only ever become text nodes.
"use strict";

const byId = (id) => document.getElementById(id);
// Okabe and Ito's colours, which stay apart under colour blindness.
const COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#8c8c8c"];
const runs = JSON.parse(byId("runs").textContent).map((run, i) => ({
    ...run,
    colour: COLOURS[i] ?? `hsl(${(i * 137) % 360} 60% 50%)`,
    shown: true,
}));
const CHARTS = [
    { title: "Loss", line: "loss", dots: "val_loss", noisy: true },
    { title: "Loss", line: "loss", dots: "val_loss", noisy: true, axis: "seconds" },
    { title: "Learning rate", line: "lr", fromZero: true },
    { title: "Gradient norm", line: "grad_norm", noisy: true, fromZero: true },
    { title: "Tokens a second", line: "tokens_per_second", noisy: true, fromZero: true },
    { title: "HellaSwag accuracy", dots: "hellaswag" },
];
const AXIS_NAMES = { tokens: "tokens", step: "steps", seconds: "time" };
const MARGIN = { left: 56, right: 20, top: 10, bottom: 24 };
const zooms = {}; // by axis, so that charts with the same one zoom together

function fill(node, attributes, children) {
    for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
    node.append(...children);
    return node;
}
const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
    fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const nameOf = (run) => [
    html("span", { class: "swatch", style: `background:${run.colour}` }),
    html("span", { class: "name" }, run.name),
];

// ---- Numbers

function brief(x, digits = 4) {
    if (!Number.isFinite(x)) return "–";
    const [unit, suffix] = [[1e12, "T"], [1e9, "B"], [1e6, "M"], [1e3, "k"]].find(([u]) => Math.abs(x) >= u) ?? [1, ""];
    const rounded = Number((x / unit).toPrecision(digits));
    return (rounded !== 0 && Math.abs(rounded) < 0.01 ? rounded.toExponential() : rounded) + suffix;
}
const timeUnit = (seconds) => (seconds >= 10800 ? [3600, " h"] : seconds >= 300 ? [60, " min"] : [1, " s"]);
const duration = (x) => (Number.isFinite(x) ? brief(x / timeUnit(x)[0], 3) + timeUnit(x)[1] : "–");
const whole = (x) => x.toLocaleString("en");

function ticks(low, high, count) {
    const power = 10 ** Math.floor(Math.log10((high - low) / count));
    const gap = [1, 2, 5, 10].map((m) => m * power).find((g) => (high - low) / g <= count) ?? 10 * power;
    const first = Math.ceil(low / gap);
    return Array.from({ length: Math.floor(high / gap) - first + 1 }, (_, i) => (first + i) * gap);
}

function logTicks(low, high) {
    if (high / low < 10) return ticks(low, high, 6);
    const found = [];
    for (let e = Math.floor(Math.log10(low)); 10 ** e <= high; e += Math.ceil(Math.log10(high / low) / 8)) {
        for (const m of high / low > 300 ? [1] : [1, 2, 5]) found.push(m * 10 ** e);
    }
    return found.filter((x) => x >= low && x <= high);
}

// A centred mean, which does not lag. It narrows towards the ends, so that a run starts and ends where it did.
function smooth(values, reach) {
    return values.map((value, i) => {
        const r = Math.min(reach, i, Math.max(values.length - 1 - i, reach >> 2));
        const near = values.slice(i - r, i + r + 1).filter((v) => v !== null);
        return value === null ? null : near.reduce((a, b) => a + b) / near.length;
    });
}

// ---- Charts

// What a chart shows of each run, as points within the zoom.
function curvesOf(chart, axis) {
    const [from, to] = zooms[axis] ?? [-Infinity, Infinity];
    const amount = chart.noisy ? byId("smoothing").valueAsNumber : 0;
    const curves = [];
    for (const run of runs.filter((r) => r.shown)) {
        for (const kind of ["line", "dots"]) {
            const series = run.series[chart[kind]];
            if (!series) continue;
            const xs = series[axis];
            const inView = (i) => xs[i] !== null && xs[i] >= from && xs[i] <= to;
            const visible = xs.map((_, i) => i).filter(inView);
            const ys = smooth(series.mean, kind === "line" ? Math.round((amount ** 2 * visible.length) / 20) : 0);
            const points = visible.filter((i) => ys[i] !== null).map((i) => ({
                x: xs[i],
                y: ys[i],
                mean: series.mean[i],
                low: (series.low ?? series.mean)[i],
                high: (series.high ?? series.mean)[i],
                step: series.step[i],
            }));
            const broken = series.broken.filter(inView).map((i) => xs[i]);
            if (points.length + broken.length > 0) curves.push({ run, kind, points, broken, width: series.width });
        }
    }
    return curves;
}

function extent(values, fallback) {
    const low = values.reduce((a, b) => Math.min(a, b), Infinity);
    const high = values.reduce((a, b) => Math.max(a, b), -Infinity);
    if (low > high) return fallback;
    const spread = Math.abs(low) / 10 || 1;
    return high - low > 1e-7 * Math.abs(high) ? [low, high] : [low - spread, high + spread];
}

// Where values fall in a canvas of this size.
function frameOf(chart, axis, curves, { width, height }) {
    const log = byId("logarithmic").checked;
    const [x0, x1] = zooms[axis] ?? extent([0, ...curves.flatMap((c) => [...c.points.map((p) => p.x), ...c.broken])]);
    const values = curves.flatMap((c) => c.points.flatMap((p) => [p.low, p.high])).filter((v) => !log || v > 0);
    const [y0, y1] = extent(chart.fromZero && !log ? [0, ...values] : values, [1, 10]);
    const warp = log ? (v) => Math.log(Math.max(v, y0)) : (v) => v;
    const [left, right, top, bottom] = [MARGIN.left, width - MARGIN.right, MARGIN.top, height - MARGIN.bottom];
    return {
        left, right, top, bottom, x0, x1,
        yTicks: log ? logTicks(y0, y1) : ticks(y0, y1, 6),
        x: (v) => left + ((v - x0) / (x1 - x0)) * (right - left),
        y: (v) => bottom - ((warp(v) - warp(y0)) / (warp(y1) - warp(y0))) * (bottom - top),
        valueAt: (pixel) => x0 + ((pixel - left) / (right - left)) * (x1 - x0),
    };
}

function drawAxes(canvas, frame, axis) {
    for (const tick of frame.yTicks) {
        const y = frame.y(tick);
        canvas.append(svg("line", { class: "rule", x1: frame.left, x2: frame.right, y1: y, y2: y }));
        canvas.append(svg("text", { x: frame.left - 6, y: y + 4, "text-anchor": "end" }, brief(tick, 5)));
    }
    const [unit, suffix] = axis === "seconds" ? timeUnit(frame.x1) : [1, ""];
    for (const tick of ticks(frame.x0 / unit, frame.x1 / unit, Math.max(2, (frame.right - frame.left) / 70))) {
        if (axis !== "seconds" && !Number.isInteger(tick)) continue;
        const x = frame.x(tick * unit);
        canvas.append(svg("line", { class: "rule", x1: x, x2: x, y1: frame.top, y2: frame.bottom }));
        canvas.append(svg("text", { x, y: frame.bottom + 16, "text-anchor": "middle" }, brief(tick, 6) + suffix));
    }
}

function drawCurve(canvas, frame, { run, kind, points, broken }) {
    const along = (field) => points.map((p) => `${frame.x(p.x).toFixed(1)},${frame.y(p[field]).toFixed(1)}`);
    const pen = { fill: "none", stroke: run.colour, "stroke-linejoin": "round" };
    if (kind === "line") {
        const band = [...along("high"), ...along("low").reverse()].join(" ");
        canvas.append(svg("polygon", { ...pen, fill: run.colour, opacity: 0.2, points: band }));
    }
    const dashes = kind === "dots" ? "3 3" : "none";
    canvas.append(svg("polyline", { ...pen, "stroke-width": 1.5, "stroke-dasharray": dashes, points: along("y").join(" ") }));
    let lastDot = -Infinity;
    for (const p of kind === "dots" || points.length === 1 ? points : []) {
        if (frame.x(p.x) - lastDot < 12) continue;
        lastDot = frame.x(p.x);
        canvas.append(svg("circle", { ...pen, style: "fill:var(--paper)", cx: lastDot, cy: frame.y(p.y), r: 3 }));
    }
    for (const x of broken) {
        canvas.append(svg("path", { ...pen, "stroke-width": 2, d: `M${frame.x(x) - 4},${frame.top - 4}l8,8m0,-8l-8,8` }));
    }
}

function showTip(event, x, curves) {
    const rows = curves.filter((c) => c.points.length > 0).map(({ run, kind, points, width }) => {
        const p = points.reduce((a, b) => (Math.abs(b.x - x) < Math.abs(a.x - x) ? b : a));
        const value = brief(p.mean) + (width > 1 ? ` (${brief(p.low)} to ${brief(p.high)})` : "");
        const when = width > 1 ? `over ${width} up to step` : "at step";
        return html("div", {}, ...nameOf(run), `${kind === "dots" ? ", validation" : ""}: ${value} ${when} ${whole(p.step)}`);
    });
    const tip = byId("tip");
    tip.replaceChildren(...rows);
    tip.hidden = rows.length === 0;
    tip.style.left = "0";
    tip.style.left = `${Math.max(0, Math.min(event.clientX + 16, innerWidth - tip.offsetWidth - 24))}px`;
    tip.style.top = `${event.clientY + 16}px`;
}

function followPointer(canvas, frame, axis, curves) {
    const cursor = svg("rect", { class: "cursor", y: frame.top, height: frame.bottom - frame.top, width: 0 });
    canvas.append(cursor);
    const pixel = (event) =>
        Math.min(frame.right, Math.max(frame.left, event.clientX - canvas.getBoundingClientRect().left));
    let start = null;
    canvas.onpointerdown = (event) => {
        start = pixel(event);
        canvas.setPointerCapture(event.pointerId);
    };
    canvas.onpointermove = (event) => {
        const [at, from] = [pixel(event), start ?? pixel(event)];
        fill(cursor, { x: Math.min(at, from), width: Math.abs(at - from) + 1 }, []);
        showTip(event, frame.valueAt(at), curves);
    };
    canvas.onpointerup = (event) => {
        const ends = [start ?? pixel(event), pixel(event)].sort((a, b) => a - b);
        start = null;
        if (ends[1] - ends[0] < 8) return;
        zooms[axis] = ends.map(frame.valueAt);
        drawCharts();
    };
    canvas.onpointerleave = () => {
        cursor.setAttribute("width", 0);
        byId("tip").hidden = true;
    };
    canvas.ondblclick = () => {
        delete zooms[axis];
        drawCharts();
    };
}

function drawCharts() {
    const figures = [];
    for (const chart of CHARTS) {
        const axis = chart.axis ?? byId("axis").value;
        const has = (run) => [chart.line, chart.dots].some((name) => run.series[name]?.[axis].some((x) => x !== null));
        if (!runs.some(has)) continue;
        const title = `${chart.title} against ${AXIS_NAMES[axis]}`;
        const absent = runs.filter((run) => run.shown && !has(run)).map((run) => run.name);
        const note = html("span", { class: "note" }, absent.length > 0 ? ` (not in the log of ${absent.join(", ")})` : "");
        const canvas = svg("svg", { role: "img", "aria-label": title });
        figures.push({ chart, axis, canvas, node: html("figure", {}, html("figcaption", {}, title, note), canvas) });
    }
    byId("charts").replaceChildren(...figures.map((figure) => figure.node));
    for (const { chart, axis, canvas } of figures) {
        const curves = curvesOf(chart, axis);
        const frame = frameOf(chart, axis, curves, canvas.getBoundingClientRect());
        drawAxes(canvas, frame, axis);
        for (const curve of curves) drawCurve(canvas, frame, curve);
        followPointer(canvas, frame, axis, curves);
    }
}

// ---- Tables and samples

function fillTable(id, titles, rows) {
    const head = html("tr", {}, ...titles.map((title) => html("th", {}, ...[title].flat())));
    byId(id).append(html("thead", {}, head), html("tbody", {}, ...rows));
}

function summaryRow(run) {
    const { loss, val_loss: validation } = run.series;
    const end = (axis) => (loss ?? Object.values(run.series)[0])[axis].at(-1);
    const toggle = html("input", { type: "checkbox", checked: "" });
    toggle.onchange = () => {
        run.shown = toggle.checked;
        drawCharts();
    };
    const best = validation?.least === undefined ? "–" : `${brief(validation.least, 5)} at step ${whole(validation.least_step)}`;
    const speed = end("seconds") ? end("tokens") / end("seconds") : null;
    const cells = [whole(end("step")), brief(end("tokens")), duration(end("seconds")), brief(speed, 3), brief(loss?.last, 5), best];
    return html("tr", {}, html("th", {}, html("label", {}, toggle, ...nameOf(run))), ...cells.map((c) => html("td", {}, c)));
}

// Those that differ come first.
function showSettings() {
    const described = runs.filter((run) => run.settings.length > 0);
    const tables = described.map((run) => new Map(run.settings));
    const rows = [...new Set(tables.flatMap((table) => [...table.keys()]))].map((name) => {
        const values = tables.map((table) => table.get(name) ?? "–");
        const look = new Set(values).size > 1 ? "differs" : "";
        return html("tr", { class: look }, html("th", {}, name), ...values.map((value) => html("td", {}, value)));
    });
    fillTable("settings", ["", ...described.map(nameOf)], rows.sort((a, b) => b.className.length - a.className.length));
    byId("settings-section").hidden = rows.length === 0;
}

function samplesOf(run) {
    const choice = html("select", { "aria-label": "step" }, ...run.samples.map((s) => html("option", {}, `step ${whole(s.step)}`)));
    const text = html("pre", {});
    choice.onchange = () => (text.textContent = run.samples[choice.selectedIndex].text);
    choice.selectedIndex = run.samples.length - 1;
    choice.onchange();
    return html("figure", {}, html("figcaption", {}, ...nameOf(run), " ", choice), text);
}

document.title = `llmx: ${runs.map((run) => run.name).join(", ")}`;
fillTable("summary", ["Run", "Steps", "Tokens", "Time", "Tokens a second", "Last loss", "Best validation loss"], runs.map(summaryRow));
showSettings();
byId("samples").append(...runs.filter((run) => run.samples.length > 0).map(samplesOf));
byId("samples-section").hidden = byId("samples").childElementCount === 0;
if (runs.some((run) => Object.values(run.series)[0].tokens[0] === null)) byId("axis").value = "step";
byId("controls").oninput = window.onresize = drawCharts;
drawCharts();
