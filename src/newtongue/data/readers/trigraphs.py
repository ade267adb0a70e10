"""Praat's backslash trigraphs, which spell special characters in ASCII: `\\ng` is `ŋ`."""

import re
import unicodedata

# Each entry is the two characters after the backslash, followed by their Unicode value.
TRIGRAPH_TABLE = (
    "!d¡ \"l“ \"p″ \"r” '1ˈ '2ˌ '^\u0301 'a' 'p′ +-± +v\u031f --– ->→ -^\u0304 -h\u00ad -m− -v\u0320 ..⋯ .3∴ .c· .fˑ "
    "/d∕ 0^\u030a 0v\u0325 3v\u0339 9+\u05e2 9-ʢ 9eʕ :-÷ :^\u0308 :fː :v\u0324 <-← <<« <=⇐ <>↔ <_≤ =/≠ =3≡ =>⇒ =~≅ "
    ">>» >_≥ ?+\u05d0 ?-ʡ ?d¿ ?gʔ A\"Ä A'Á A;Ą A^Â A`À AeÆ AlΑ AoÅ At∀ A~Ã B+\u05d1 BeΒ C%\u05e5 C'Ć C+\u05e6 C,Ç C<Č "
    "CiΧ D+\u05d3 D-Đ D<Ď DeΔ Dv\u033b E\"Ë E'É E;Ę E<Ě E^Ê E`È EpΕ Er∃ EtΗ FIﬁ FLﬂ FiΦ G+\u05d2 G<Ǧ G^ʛ GaΓ H+\u05d4 "
    "I\"Ï I'Í I^Î I`Ì IoΙ J+\u05d9 K%\u05da K+\u05db KaΚ L+\u05dc L/Ł LaΛ Lp£ M%\u05dd M+\u05de MuΜ N%\u05df N'Ń "
    "N+\u05e0 N<Ň N^\u0306 NuΝ Nv\u032a N~Ñ O\"Ö O'Ó O.ʘ O/Ø O:Ő O^Ô O`Ò Oeɶ OmΩ OnΟ O|∅ O~Õ P%\u05e3 P+\u05e4 PiΠ "
    "PsΨ Q+\u05e7 R+\u05e8 R<Ř RoΡ S'Ś S+\u05e1 S<Š SS§ SiΣ T(\u0318 T)\u0319 T+\u05ea T<Ť TM™ T^\u031d TaΤ TeΘ ThÞ "
    "Tt⊥ Tv\u031e U\"Ü U'Ú U:Ű U^Û U`Ù UoŮ UpΥ Uv\u033a V+\u05d5 Vr√ W+\u05e9 X+\u05d7 XiΞ Y\"Ÿ Y'Ý Y+\u05d8 Y=¥ Z!Ż "
    "Z'Ź Z+\u05d6 Z<Ž ZeΖ [f[ ]f] ^#⇑ ^9ˁ ^?ˀ ^Gᶭ ^Hʱ ^Mᵚ ^Nᵑ ^Yᶣ ^^\u0302 ^fᶠ ^gˠ ^hʰ ^jʲ ^lˡ ^mᵐ ^nⁿ ^sˢ ^wʷ ^xˣ "
    "^yʸ ^|↑ _#⇓ _u‿ _|↓ `^\u0300 a\"ä a'á a;ą a^â a_ª a`à abɒ aeæ alα an∧ aoå apʼ asɑ atɐ ayɒ a~ã b^ɓ bcʙ beβ bfβ "
    "bs\\ bu• c'ć c,ç c/¢ c<č c=⊂ cE\u05b5 ccɕ cfχ ciχ cl♣ cn\u031a co© ctɔ cu¤ cv\u031c d-đ d.ɖ d<ď d^ɗ dd∂ deδ dg° "
    "dhð di♦ dq\u05bc e\"ë e'é e-ɘ e;ę e<ě e=∈ e^ê e`è efɛ epε eq⇔ erɜ etη eu€ f.ɽ f2ϕ f5❀ fdƒ ffɸ fhɾ fiφ g<ǧ g^ɠ "
    "gaγ gcɢ gfɣ gsɡ h-ħ hI\u05b4 hO\u05b9 h^ɦ hcʜ he♥ hjɧ hr˞ hsʊ htɥ i\"ï i'í i-ɨ i^î i`ì icɪ idɿ in∫ ioι irʅ j-ɟ "
    "j^ʄ jcʝ kaκ kbɞ l-ɬ l.ɭ l/ł laλ lcʟ li\u0361 lzɮ l~ɫ mjɱ mlɰ mtɯ muμ n'ń n.ɳ n<ň ncɴ ngŋ ni∩ njɲ no¬ nuν "
    "nv\u032f n~ñ o\"ö o'ó o+⊕ o-ɵ o/ø o2ϖ o:ő o^ô o_º o`ò oc∝ oeœ omω onο oo∞ or∨ ox⊗ o~õ pA\u05b7 pf☞ piπ psψ "
    "qA\u05b8 qU\u05bb r.ɻ r<ř rcʀ re® rhɤ riʁ rlɺ roρ rtɹ s'ś s.ʂ s2ς s<š sE\u05b6 sU\ufb35 shʃ siσ sp♠ srɚ ssß su∑ "
    "swə t.ʈ t2ϑ t<ť tSʧ taτ teθ tfθ thþ tm™ tsʦ u\"ü u'ú u-ʉ u:ű u^û u`ù un_ uoů upυ uu∪ vO\ufb4b v^\u030c vsʋ vtʌ "
    "wtʍ xiξ xx× y\"ÿ y'ý ycʏ ytʎ z!ż z'ź z.ʐ z<ž zcʑ zeζ zhʒ |-ǂ |1ǀ |2ǁ |f| |v\u0329 ||¶ ~<\u0334 ~^\u0303 ~v\u0330 "
    "~~≈ "
)
CHARACTER_BY_TRIGRAPH = {f"\\{entry[:2]}": entry[2:] for entry in TRIGRAPH_TABLE.split()}
# A backslash, a sign and a space are that sign, which Praat would otherwise read as a text style.
CHARACTER_BY_TRIGRAPH |= {f"\\{sign} ": sign for sign in "#$%^_"}
TRIGRAPH_PATTERN = re.compile(r"\\[^\\]{2}")


def decode_trigraphs(text: str) -> str:
    """Return `text` as Praat displays it. An unknown trigraph is kept."""
    decoded = TRIGRAPH_PATTERN.sub(lambda match: CHARACTER_BY_TRIGRAPH.get(match[0], match[0]), text)
    return text if decoded == text else unicodedata.normalize("NFC", decoded)


def escape_trigraphs(text: str) -> str:
    """Return a label that Praat displays as `text`."""
    return text.replace("\\", "\\bs")
