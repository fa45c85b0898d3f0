{% macro fill(name, colour, opacity, outline="solid", width=0.5) %}
<symbol type="fill" name="{{ name }}"><layer class="SimpleFill"><Option type="Map">
  <Option type="QString" name="color" value="#{{ opacity }}{{ colour[1:] }}"/>
  <Option type="QString" name="outline_color" value="{{ colour }}"/>
  <Option type="QString" name="outline_style" value="{{ outline }}"/>
  <Option type="QString" name="outline_width" value="{{ width }}"/>
</Option></layer></symbol>
{% endmacro %}
<qgis version="3.22" styleCategories="Symbology|Forms">
{% if "map" in looks %}
<pipe><rasterrenderer type="paletted" band="1" opacity="0.55"><colorPalette>
  <paletteEntry value="0" color="#000000" alpha="0" label="no change"/>
  <paletteEntry value="255" color="{{ colours.built }}" alpha="255" label="change"/>
</colorPalette></rasterrenderer></pipe>
{% elif "confidence" in looks %}
<pipe><rasterrenderer type="singlebandpseudocolor" band="1" opacity="0.75" classificationMin="0" classificationMax="1">
  <rastershader><colorrampshader colorRampType="INTERPOLATED" minimumValue="0" maximumValue="1">
    <item value="0.1" color="#ffffb2" alpha="0" label="0.1"/>
    <item value="0.3" color="#fed976" alpha="200" label="0.3"/>
    <item value="0.6" color="#fd8d3c" alpha="255" label="0.6"/>
    <item value="1" color="#bd0026" alpha="255" label="1"/>
  </colorrampshader></rastershader>
</rasterrenderer></pipe>
{% endif %}
{% if "polygons" in looks %}
<renderer-v2 type="RuleRenderer">
  <rules>
    <rule label="rejected" symbol="rejected" filter="lower(verdict) LIKE 'reject%'"/>
    <rule label="checked area" symbol="checked" filter="lower(verdict) = 'checked area'"/>
    {% for kind in colours %}
    <rule label="{{ kind }}" symbol="{{ kind }}" filter="coalesce(kind, 'other') = '{{ kind }}' AND lower(coalesce(verdict, '')) NOT LIKE 'reject%' AND lower(coalesce(verdict, '')) != 'checked area'"/>
    {% endfor %}
    <rule label="accepted" symbol="accepted" filter="lower(verdict) LIKE 'accept%'"/>
  </rules>
  <symbols>
    {{ fill("rejected", "#dddddd", "00", "dot") }}{{ fill("accepted", "#30ff60", "00", width=0.8) }}
    {{ fill("checked", "#ffffff", "00", "dash") }}
    {% for kind, colour in colours.items() %}{{ fill(kind, colour, "30") }}{% endfor %}
  </symbols>
</renderer-v2>
<fieldConfiguration><field name="verdict"><editWidget type="ValueMap"><config><Option type="Map">
  <Option type="List" name="map">
    {% for verdict in ("", "accepted", "rejected", "checked area") %}
    <Option type="Map"><Option type="QString" name="{{ verdict or 'none' }}" value="{{ verdict }}"/></Option>
    {% endfor %}
  </Option>
</Option></config></editWidget></field></fieldConfiguration>
{% elif "windows" in looks %}
<renderer-v2 type="singleSymbol"><symbols>{{ fill("0", "#ffffff", "00", "dash", 0.2) }}</symbols></renderer-v2>
{% endif %}
</qgis>
