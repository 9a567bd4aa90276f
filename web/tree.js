// A call tree in flat arrays, depth first, so that a subtree is a stretch of indexes.
// Its nodes tell source lines apart; frames.js joins them by function as they are drawn.

/** @type {(func: Func) => boolean} */
export const isCode = (func) => !["root", "process", "unmeasured"].includes(func.kind);

/** @type {(text: string) => string} Escapes text for a regular expression. */
export const escapeRegExp = (text) => text.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");

export class Tree {
  /** @type {Func[] | null} */
  #costs = null;
  /** @type {Map<string, Frame>} The graphs that `rootFrame` has built. */
  roots = new Map();

  /**
   * @param {Api.StackColumns} stacks
   * @param {Float64Array | null} before for a comparison, the part of `stacks.self` that is A's
   */
  constructor(stacks, before = null) {
    const count = stacks.parent.length;
    this.labels = stacks.labels;
    /** @type {Func[]} */
    this.functions = [];
    /** @type {Map<string, Func>} */
    this.byKey = new Map();
    const funcOfLabel = Int32Array.from(stacks.labels.name, (_, label) => this.#intern(label));

    const sizes = new Int32Array(count).fill(1);
    for (let node = count - 1; node > 0; node--) sizes[stacks.parent[node]] += sizes[node];

    const parent = (this.parent = new Int32Array(count));
    /** One past the last node of each subtree. */
    const end = (this.end = new Int32Array(count));
    const label = (this.label = new Int32Array(count));
    const func = (this.func = new Int32Array(count));
    const self = (this.self = new Float64Array(count));
    /** Where each node of `stacks` is. */
    const place = (this.place = new Int32Array(count));
    const next = new Int32Array(count);
    for (let node = 0; node < count; node++) {
      const above = stacks.parent[node];
      const at = (place[node] = next[above]);
      next[above] += sizes[node];
      next[node] = at + 1;
      parent[at] = place[above];
      end[at] = at + sizes[node];
      label[at] = stacks.label[node];
      func[at] = funcOfLabel[stacks.label[node]];
      self[at] = stacks.self[node];
    }
    this.total = this.subtreeSums(self.slice());
    const placed = before && new Float64Array(count);
    if (placed) before.forEach((weight, node) => (placed[place[node]] = weight));
    this.before = placed && this.subtreeSums(placed);
    this.weight = this.total[0];
    self.forEach((weight, node) => (this.functions[func[node]].self += weight));
    this.eachOutermost((node, id) => (this.functions[id].total += this.total[node]));
  }

  /** @param {number} label */
  #intern(label) {
    const { labels } = this;
    const [name, module, kind] = [labels.name[label], labels.module[label], labels.kind[label]];
    const file = labels.file[label];
    const home = kind === "managed" ? (file ?? module) : module;
    const key = label ? `${name}@${home || kind}` : "";
    let func = this.byKey.get(key);
    if (!func) {
      func = { id: this.functions.length, key, name, module, kind, file, self: 0, total: 0 };
      this.functions.push(func);
      this.byKey.set(key, func);
    }
    return func.id;
  }

  /** @param {Float64Array} values */
  subtreeSums(values) {
    const { parent } = this;
    for (let node = values.length - 1; node > 0; node--) values[parent[node]] += values[node];
    return values;
  }

  /**
   * Visits the nodes that are not below another of them with the same function.
   * @type {(visit: (node: number, func: number) => void, within?: Uint8Array) => void}
   */
  eachOutermost(visit, within) {
    const { func, end, functions } = this;
    const reach = new Int32Array(functions.length);
    for (let node = 0; node < func.length; node++) {
      if (node < reach[func[node]] || (within && !within[node])) continue;
      reach[func[node]] = end[node];
      visit(node, func[node]);
    }
  }

  /** @param {number} id */
  outermostOf(id) {
    return this.outermost(new Uint8Array(this.functions.length).fill(1, id, id + 1));
  }

  /** The functions that have any weight, without the root and the processes; heaviest first. */
  costs() {
    return (this.#costs ??= this.functions
      .filter((f) => f.total > 0 && f.kind !== "root" && f.kind !== "process")
      .sort((a, b) => b.self - a.self || b.total - a.total));
  }

  /** @param {string} wanted a key, NAME@FILE or NAME; of several, the heaviest is taken */
  find(wanted) {
    const { name, file } = this.labels;
    const fits = (/** @type {number} */ label) =>
      name[label] === wanted ||
      (wanted.startsWith(`${name[label]}@`) &&
        `/${file[label]}`.endsWith(`/${wanted.slice(name[label].length + 1)}`));
    const named = () =>
      [...name.keys()].filter(fits).map((label) => this.functions[this.#intern(label)]);
    const found = this.byKey.get(wanted) ?? named().sort((a, b) => b.total - a.total)[0];
    return wanted && found?.total > 0 ? found : null;
  }

  /**
   * The nodes of the marked functions that have no marked ancestor.
   * @param {Uint8Array} marked by function id
   */
  outermost(marked) {
    const { func, end } = this;
    const nodes = [];
    for (let node = 0; node < func.length;) {
      if (marked[func[node]]) {
        nodes.push(node);
        node = end[node];
      } else node++;
    }
    return nodes;
  }

  /** @param {Uint8Array} marked the weight of the stacks that hold any of these functions */
  weightUnder(marked) {
    return this.outermost(marked).reduce((sum, node) => sum + this.total[node], 0);
  }

  /** @param {Func} wanted the weight of the kernel's frames that it calls itself */
  kernelWeight(wanted) {
    const { func, parent, total, functions } = this;
    if (wanted.kind === "kernel") return 0;
    let weight = 0;
    for (let node = 1; node < func.length; node++) {
      const entered = func[parent[node]] === wanted.id && functions[func[node]].kind === "kernel";
      if (entered) weight += total[node];
    }
    return weight;
  }

  /** @param {Func} wanted */
  lines(wanted) {
    const { func, label, end, labels } = this;
    /** @type {Map<number, {file: string, line: number, self: number, total: number, reach: number}>} */
    const lines = new Map();
    for (let node = 0; node < func.length; node++) {
      if (func[node] !== wanted.id) continue;
      const [file, line] = [labels.file[label[node]] ?? "", labels.line[label[node]] ?? 0];
      const cost = lines.get(label[node]) ?? { file, line, self: 0, total: 0, reach: 0 };
      lines.set(label[node], cost);
      cost.self += this.self[node];
      if (node < cost.reach) continue;
      cost.total += this.total[node];
      cost.reach = end[node];
    }
    return [...lines.values()].filter((cost) => cost.total > 0);
  }

  /**
   * @param {string} search part of a name in any case, or a /regular expression/
   * @returns {Uint8Array | null} by function id
   */
  matches(search) {
    if (!search) return null;
    let pattern = new RegExp(escapeRegExp(search), "i");
    try {
      if (/^\/.+\/$/.test(search)) pattern = new RegExp(search.slice(1, -1));
    } catch {
      // Half typed: go on taking it as plain text.
    }
    return Uint8Array.from(this.functions, (func) => +(func.id > 0 && pattern.test(func.name)));
  }
}
