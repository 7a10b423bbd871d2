"""What a reply must be, as the text of a grammar in llguidance's dialect of Lark."""
