// The boxes of a flame graph. A frame finds its children only when it is wide enough to be drawn,
// so inverting a million nodes, or gathering a function's callers, costs what is on the screen.

export class Frame {
  /** @type {Frame[] | null} */
  #children = null;

  /**
   * @param {Tree} tree
   * @param {Func} func
   * @param {Frame | null} parent
   * @param {boolean} upward whether its children are callers
   */
  constructor(tree, func, parent, upward) {
    this.tree = tree;
    this.func = func;
    this.parent = parent;
    this.upward = upward;
    /** @type {number} */
    this.depth = parent ? parent.depth + 1 : 0;
    /** Where it starts, in units of weight. */
    this.left = 0;
    this.total = 0;
    this.self = 0;
    /** In a comparison, the part of `total` that is A's. */
    this.before = 0;
    /** @type {number[]} The nodes that it stands for, each followed by its weight. */
    this.members = [];
  }

  /** @type {(node: number, weight: number) => void} */
  add(node, weight) {
    this.members.push(node, weight);
    this.total += weight;
    if (!this.upward) this.self += this.tree.self[node];
    if (this.tree.before) this.before += this.tree.before[node];
  }

  children() {
    return (this.#children ??= this.#expand());
  }

  #expand() {
    const { tree, members } = this;
    /** @type {Map<number, Frame>} */
    const found = new Map();
    /** @type {(node: number, weight: number) => void} */
    const add = (node, weight) => {
      if (weight <= 0) return;
      const id = tree.func[node];
      let child = found.get(id);
      if (!child) found.set(id, (child = new Frame(tree, tree.functions[id], this, this.upward)));
      child.add(node, weight);
    };
    for (let at = 0; at < members.length; at += 2) {
      const node = members[at];
      if (!this.upward) {
        for (let child = node + 1; child < tree.end[node]; child = tree.end[child]) {
          add(child, tree.total[child]);
        }
      } else if (node === 0) {
        for (let leaf = 1; leaf < tree.self.length; leaf++) add(leaf, tree.self[leaf]);
      } else if (tree.parent[node]) add(tree.parent[node], members[at + 1]);
    }
    // Callees go by name, so that they keep their places while a live graph grows.
    const children = [...found.values()].sort(
      this.upward ? (a, b) => b.total - a.total : (a, b) => (a.func.name < b.func.name ? -1 : 1),
    );
    let left = this.left;
    for (const child of children) [child.left, left] = [left, left + child.total];
    return children;
  }

  /** The frames from the root down to this one. */
  ancestry() {
    /** @type {Frame[]} */
    const frames = [this];
    for (let frame = this.parent; frame; frame = frame.parent) frames.push(frame);
    return frames.reverse();
  }

  /** What `follow` needs to find this frame again, in another tree too. */
  path() {
    const [, ...belowRoot] = this.ancestry();
    return belowRoot.map((frame) => frame.func.key);
  }

  /**
   * As far along a path as this tree goes.
   * @param {string[]} keys
   */
  follow(keys) {
    /** @type {Frame} */
    let frame = this;
    for (const key of keys) {
      const child = frame.children().find((candidate) => candidate.func.key === key);
      if (!child) break;
      frame = child;
    }
    return frame;
  }
}

/**
 * Without `func`, the whole graph, top down or inverted. With it, its callees or its callers.
 * @param {Tree} tree
 * @param {boolean} upward
 */
export function rootFrame(tree, upward, func = tree.functions[0]) {
  const key = `${upward} ${func.id}`;
  let root = tree.roots.get(key);
  if (!root) {
    tree.roots.set(key, (root = new Frame(tree, func, null, upward)));
    for (const node of tree.outermostOf(func.id)) root.add(node, tree.total[node]);
  }
  return root;
}
