// The views that are cards and tables.

const nodeLink = (node, name = node?.name) => (node ? filled(link(`%${name}`, () => select(node)), { title: name }, []) : name ? mono(`%${name}`) : "");
const inputLink = (record) => nodeLink(inputNode(record.node, record.function), record.node);
const launchCount = () => total([...kernels.values()], (kernel) => kernel.launches);
/** A profile has rows for copies and library steps too, which have no loops. */
const kernelCount = () => total([...kernels.values()], (kernel) => +Boolean(kernel.loops));
const inLaunches = (count) => `${counted(count)} ${count === 1 ? "launch" : "launches"}`;
const kernelLink = (name) => link(`@${name}`, () => showKernel(name));
const sourceLabel = (source) => element("span", { class: "mono faint unbroken", title: source ?? "" }, fileName(source));
const showKernel = (kernel) => update({ view: "Kernels", kernel });
const paragraph = (...content) => element("p", { class: "faint" }, content);

function overview() {
  const { stats } = data;
  const ops = Object.entries(stats.ops);
  const atLeast = Object.keys(stats.unknown).length ? "at least; some ops are unknown" : "in one run";
  const tiles = [
    tile("Nodes", counted(stats.nodes), `in ${counted(stats.functions, "function")}`),
    tile("Arithmetic", inFlops(stats.flops), atLeast),
    tile("Bytes moved", inBytes(stats.bytes_moved), "estimate, as it was read"),
    tile("Parameters", inBytes(stats.parameter_bytes), "inputs of the entry"),
    tile("Peak memory", inBytes(stats.peak_bytes), "estimate, as it was read"),
    !data.obstacle && tile("Kernels", counted(kernelCount()), `in ${inLaunches(launchCount())}`),
  ];
  const costs = (x) => [inFlops(x.flops), inBytes(x.bytes)];
  return sheet(
    data.obstacle && element("div", { class: "notice wide" }, `tensorglass did not compile this program: ${data.obstacle}.`),
    element("div", { class: "tiles wide" }, tiles),
    card("Heaviest nodes", table(["Node", "Op", "Source", " FLOPs", " Bytes"], stats.heaviest_nodes, (x) => [inputLink(x), unbroken(x.op), sourceLabel(x.source), ...costs(x)])),
    card("Ops", table(["Op", "", " Nodes"], ops, ([op, count]) => [link(op, () => search(op)), bar(count / ops[0][1]), counted(count)], 12)),
    card("Heaviest source lines", table(["Source", " Nodes", " FLOPs", " Bytes"], stats.heaviest_sources, (x) => [link(fileName(x.source), () => search(x.source)), counted(x.nodes), ...costs(x)])),
    card("Largest parameters", table(["Node", "Type", " Bytes"], stats.parameters, (x) => [inputLink(x), mono(clipped(x.type, 60)), inBytes(x.bytes)])),
    stats.collectives.length > 0 && wide(card("Collectives", table(["Op", " Nodes", " Runs", " Bytes from one device"], stats.collectives, (x) => [x.op, x.nodes, counted(x.runs), inBytes(x.bytes)]))),
    wide(card("How far to trust these figures", stats.notes.map((note) => paragraph(note)))),
  );
}

/** The slowest first or, without a profile, the one with the most work. */
function kernelRows() {
  const weightOf = (kernel) => (data.profile ? kernel.seconds : kernel.launches * (kernel.flops + 10 * kernel.bytes));
  return [...kernels.values()].map((kernel) => ({ kernel, weight: weightOf(kernel) })).sort((a, b) => b.weight - a.weight);
}

function againstLimits({ limit, shareOfLimit, skipsTiles }) {
  if (skipsTiles) return faint("unknown: it skips tiles");
  return limit && [`${Math.round(100 * shareOfLimit)}%`, faint(` of ${limit}`)];
}

function kernelsView() {
  if (kernels.get(state.kernel)?.loops) return kernelView(kernels.get(state.kernel));
  const rows = kernelRows();
  const { profile } = data;
  const headings = ["Kernel", "Ops", "Result", " Launches", " FLOPs each", " Bytes each", ...(profile ? [" Time", "", " Against the limits"] : [""])];

  function cells({ kernel, weight }) {
    const share = bar(weight / (rows[0].weight || 1));
    const time = kernel.runsAtLoad ? faint("at load") : profile && inSeconds(kernel.seconds);
    return [
      kernel.loops ? kernelLink(kernel.name) : mono(kernel.name), clipped(kernel.ops.join(" "), 50), faint(clipped(kernel.result, 36)),
      counted(kernel.launches), kernel.loops && inFlops(kernel.flops), kernel.loops && inBytes(kernel.bytes),
      ...(profile ? [time, share, againstLimits(kernel)] : [time || share]),
    ];
  }

  const notes = [
    !profile && "Ranked by an estimate of their work, with each loop taken once. With --profile, they are timed. ",
    rows.some((row) => row.kernel.skipsTiles) && "The FLOPs of an attention include the tiles that its mask lets it skip. ",
    rows.some((row) => row.kernel.runsAtLoad) && "A kernel that depends only on constants runs at load, and has no launches in a run.",
  ];
  return sheet(
    profile && wide(card(
      `${inSeconds(total(rows, (row) => row.kernel.seconds))} in one run, on ${counted(profile.threads, "thread")}`,
      paragraph(`This machine reached ${inFlops(profile.flops)}/s in f32, ${inBytes(profile.bandwidths.at(-1)[1])}/s from memory, `,
        `and ${inBytes(profile.bandwidths[0][1])}/s from its nearest cache. A kernel is held to the fastest level that its data fits in. `,
        rows.some((row) => row.kernel.peakFactor > 1) ? "A kernel with dot-product instructions is held to two or four times that peak, so it may lie above the roof. " : "",
        "A larger dot took longer."),
      rooflineChart(rows.map((row) => row.kernel), profile),
    )),
    wide(card("Kernels", paragraph(notes), table(headings, rows, cells))),
  );
}

function scheduleOf(kernel, withSteps) {
  return kernel.schedule.map(([title, steps, loops]) => [
    chips(faint(title), loops.map(([name, extent, mode]) => chip(`${name}: ${extent}${mode === "serial" ? "" : ` ${mode}`}`, mode))),
    withSteps && element("p", { class: "steps" }, (steps.length ? steps : ["no steps"]).map((step) => [element("span", {}, step), " "])),
  ]);
}

function kernelView(kernel) {
  const launches = fusionsByKernel.get(kernel.name) ?? [];
  const listing = (id, lines) => element("pre", { id, class: "listing" }, lines.join("\n"));
  const some = (links) => chips(links.slice(0, 24).map((each) => nodeLink(linked(each))), links.length > 24 && faint(`and ${links.length - 24} more`));
  return [
    element("div", { class: "toolbar" }, element("button", { onclick: () => showKernel(null) }, "← All kernels"), mono(`@${kernel.name}`), faint(kernel.result)),
    sheet(
      card("Schedule: loops from the outermost, and the steps to them", kernel.schedule.length ? scheduleOf(kernel, true) : faint("It was written as loops.")),
      card("Nodes, in order", some(launches[0]?.nodes ?? []), element("h3", {}, "Launched for"), some(launches.map((launch) => launch.node))),
      card("Loops", listing("loops", kernel.loops)),
      card("Assembly", listing("assembly", kernel.assembly)),
    ),
  ];
}

function rulesView() {
  const byRule = [...grouped(firings, (step) => [step.rule])].sort(([, a], [, b]) => b.length - a.length);
  const [chosen, steps] = byRule.find(([rule]) => rule === state.rule) ?? byRule[0] ?? ["", []];
  const summary = ([rule, fired]) => {
    const [label, pattern] = data.rules[rule];
    return [link(rule, () => update({ rule })), chip(label, label), mono(faint(clipped(pattern, 90))), bar(fired.length / byRule[0][1].length), counted(fired.length)];
  };
  const firing = (step) => [
    nodeLink(linked(step.before), step.beforeName), step.beforeOp,
    [step.afterOp, step.afterName !== step.beforeName && [" ", nodeLink(linked(step.after), step.afterName)]],
  ];
  return sheet(
    wide(card("Rules that fired", chosen ? table(["Rule", "Label", "Pattern", "", " Times"], byRule, summary) : faint("No rule found anything to simplify."))),
    chosen && wide(card(`Where ${chosen} fired`, table(["Node", "Was", "Became"], steps, firing))),
  );
}

function fusionView() {
  const cells = (x) => [inBytes(x.bytes), nodeLink(linked(x.value)), chips(x.users.map((user) => nodeLink(linked(user)))), x.reason];
  return sheet(
    element(
      "div", { class: "tiles wide" },
      tile("Edges fused", counted(total(fusions, (fusion) => fusion.fusedEdges)), "inside a kernel"),
      tile("Values not fused", counted(crossings.length), "from one kernel to another"),
      tile("Launches", counted(launchCount()), `of ${counted(kernelCount(), "kernel")}`),
    ),
    wide(card(
      "Why these were not fused",
      paragraph("These are the decisions of tensorglass's own compiler, not of XLA's. ",
        "A value counts once for each kernel that reads it. The cost is that of reading it, and of writing it if nothing else needs it."),
      table([" Cost", "From", "To", "Reason"], crossings.toSorted((a, b) => b.bytes - a.bytes), cells),
    )),
  );
}

function memoryView() {
  const timeline = data.timelines[state.timeline];
  const { levels, lasting, steps, buffers, isExact } = timeline;
  const peak = levels.indexOf(greatest(levels));
  const step = state.step ?? peak;
  const live = buffers.filter(([, , , first, last]) => first <= step && step <= last);
  const cells = ([maker, type, bytes, , , role, source]) => [
    inBytes(bytes), bar(bytes / live[0][2]), chip(text(role), text(role)), nodeLink(linked(maker)), mono(withoutLayout(text(type))), sourceLabel(text(source)),
  ];
  const choose = (number) => update({ timeline: number, step: null });
  const shares = Object.entries(lasting).map(([role, heights]) => [role, heights[step]]);
  shares.push(["temporary", levels[step] - total(shares, ([, bytes]) => bytes)]);
  const legend = chips(shares.filter(([, bytes]) => bytes).map(([role, bytes]) => chip(`${role} ${inBytes(bytes)}`, role)));
  return [
    element("div", { class: "toolbar" }, segments(data.timelines.map((x) => x.title), state.timeline, choose), faint("Click on the chart to see what is live then.")),
    sheet(
      wide(card(`Peak: ${inBytes(levels[peak])}, ${isExact ? "exact" : "an estimate"}`, legend, timelineChart(timeline, step, (at) => update({ step: at })))),
      wide(card(
        [`${inBytes(levels[step])} are live ${step === peak ? "at the peak" : `at step ${counted(step)}`}`, steps[step] && [", while it runs ", nodeLink(linked(steps[step]))]],
        table([" Bytes", "", "Role", "Made by", "Type", "Source"], live, cells),
      )),
    ),
  ];
}
