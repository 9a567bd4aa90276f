import js from "@eslint/js";

const JOINED = "ebpfprof/output/dashboard/bundle.py cannot join this form into the HTML export.";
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
      "no-restricted-syntax": [
        "error",
        ...[
          "ImportDefaultSpecifier, ImportNamespaceSpecifier, ImportExpression",
          "ImportDeclaration[specifiers.length=0]",
          "ExportDefaultDeclaration, ExportAllDeclaration, ExportSpecifier",
          "ExportNamedDeclaration > VariableDeclaration[kind='let']",
          "AwaitExpression:not(:function AwaitExpression)",
        ].map((selector) => ({ selector, message: JOINED })),
      ],
    },
  },
];
