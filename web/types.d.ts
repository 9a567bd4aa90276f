// The types that all of the page uses. Those of the server's documents, `Api.*`, are generated.

type Context = import("#web/context.js").Context;
type Frame = import("#web/frames.js").Frame;
type Tree = import("#web/tree.js").Tree;

/** What an element can hold. False, null and undefined are left out. */
type Child = Node | string | false | null | undefined;
/** To the state in the URL. An empty value removes its name. */
type Changes = Record<string, string | number | string[] | null | undefined>;
type Query = Record<string, string | number | null | undefined>;
/** Fetches the document /api/NAME. */
type Ask = <N extends keyof Api.Documents>(name: N, query?: Query) => Promise<Api.Documents[N]>;

interface View {
  id: string;
  title: string;
  element: HTMLElement;
  /**
   * Fetches, and returns the function that draws. That is called only if the user has not moved
   * on, and may return an empty state to be shown instead of `element`.
   */
  load(context: Context): Promise<() => HTMLElement | void>;
}
type Panel = Pick<View, "element" | "load">;

interface Func {
  id: number;
  /** Names it in a URL. */
  key: string;
  name: string;
  module: string;
  kind: string;
  file: string | null;
  self: number;
  /** With recursion counted once. */
  total: number;
}

interface Column<Row> {
  title: string;
  /** Decides its width. */
  style: "name" | "text" | "short" | "number" | "weight" | "trace";
  /** What it sorts by, if it does. */
  value?: (row: Row) => number | string;
  /** The value, unless this is given. */
  cell?: (row: Row) => Child;
}
