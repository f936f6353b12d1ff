"""From a request to tokens: templates, history, images and grammars."""
