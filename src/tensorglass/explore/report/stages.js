// Each stage beside the one before it: a node is on one row with its own earlier self, and with the cause of any change.

let showsOnlyChanges = false;

function alignedRows(before, after) {
  const rows = [];
  const rowOf = new Map();
  const earlier = new Set(before?.functions.map((owner) => owner.name));
  for (const owner of after.functions) {
    rows.push({ heading: owner, isNew: !earlier.has(owner.name), extra: [] });
    for (const right of owner.nodes) {
      const { source, status, cause } = arrivalOf(right);
      const left = status === "added" ? undefined : source;
      rows.push({ left, right, kind: status, cause, extra: [] });
      if (left) rowOf.set(left, rows.at(-1));
    }
  }
  // What is gone goes after the last node before it that stayed.
  const gone = { extra: [] };
  const headings = new Map(rows.filter((row) => row.heading).map((row) => [row.heading.name, row]));
  for (const owner of before?.functions ?? []) {
    let last = headings.get(owner.name);
    if (!last) {
      last = gone;
      gone.extra.push({ heading: owner, isGone: true });
    }
    for (const left of owner.nodes) {
      if (rowOf.has(left)) last = rowOf.get(left);
      else last.extra.push({ left, kind: "removed", cause: departureOf(left).cause });
    }
  }
  const rest = gone.extra.filter((row, at) => !row.heading || gone.extra[at + 1]?.left);
  return [...rows.flatMap((row) => [row, ...row.extra]), ...rest];
}

function stagesView() {
  const [before, after] = [stages[state.stage.number - 1], state.stage];
  const all = (after.rows ??= alignedRows(before, after));
  const rows = showsOnlyChanges && before ? all.filter((row) => row.kind || row.heading) : all;
  const holds = (row) => state.selected && [row.left, row.right].includes(state.selected);

  function cell(row, node) {
    if (!node) return element("div");
    const onclick = () => select(node, true);
    return element("div", { class: `line ${row.kind} ${holds(row) ? "selected" : ""}`, title: fullName(node), onclick }, "  ", nodeLine(node, shortName));
  }

  function drawn(row) {
    const title = row.heading && `@${row.heading.name}`;
    const headings = [!row.isNew && title, !row.isGone && title].map((x) => element("div", { class: "heading" }, x));
    const cells = row.heading ? headings : [cell(row, row.left), cell(row, row.right)];
    if (!before) return element("div", { class: "pair" }, filled(cells[1], { style: "grid-column: 1 / -1" }, []));
    const cause = element("div", { class: row.heading ? "heading" : "cause faint", title: row.cause }, row.cause);
    return element("div", { class: "pair" }, cells, cause);
  }

  const list = longList(rows.length, (at) => drawn(rows[at]), Math.max(0, rows.findIndex(holds)));
  state.repaint = (isInPlace) => {
    list.paint();
    return isInPlace || !state.selected;
  };
  const counts = ["added", "changed", "removed"].map((kind) => chip(`${counted(total(all, (row) => +(row.kind === kind)))} ${kind}`, kind));
  function onchange(event) {
    showsOnlyChanges = event.target.checked;
    render();
  }
  const filter = element("label", {}, element("input", { type: "checkbox", checked: showsOnlyChanges ? "" : undefined, onchange }), " Only changes");
  const heads = [before, after].filter(Boolean).map((x) => element("div", {}, x.name, faint(`  ${counted(x.nodes.length, "node")}`)));
  if (before) heads.push(element("div", {}, "Pass or rule"));
  return [element("div", { class: "toolbar" }, stageSwitch(), before && [counts, filter]), element("div", { class: "pair heads" }, heads), list];
}
