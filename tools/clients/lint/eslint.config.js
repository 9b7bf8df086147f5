import js from '@eslint/js'
import typescript from 'typescript-eslint'

export default [js.configs.recommended, ...typescript.configs.strict, {
  languageOptions: { parserOptions: { project: true } },
  rules: {
    // tsc finds these, and knows Node's globals.
    'no-undef': 'off',
    'eqeqeq': 'error',
    'max-len': ['error', 100],
    '@typescript-eslint/await-thenable': 'error',
    '@typescript-eslint/no-floating-promises': 'error',
    '@typescript-eslint/no-misused-promises': 'error',
  },
}]
