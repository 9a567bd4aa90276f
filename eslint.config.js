import js from "@eslint/js";

const RELATIVE = "A module in a data: URL cannot resolve a relative path: import from #web/.";
const MARKUP = "Names come from the target and must stay text: build elements with dom.js.";

export default [
  js.configs.recommended,
  {
    rules: {
      "no-undef": "off", // tsc knows the browser's globals.
      eqeqeq: "error",
      "no-eval": "error",
      "no-new-func": "error",
      "no-var": "error",
      "prefer-const": "error",
      "no-restricted-properties": [
        "error",
        ...["innerHTML", "outerHTML", "insertAdjacentHTML"].map((property) => ({
          property,
          message: MARKUP,
        })),
      ],
      "no-restricted-imports": ["error", { patterns: [{ regex: "^[./]", message: RELATIVE }] }],
    },
  },
];
