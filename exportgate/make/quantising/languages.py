"""Text in other languages to calibrate on. None of it may be among the texts that judge."""
# ruff: noqa: RUF001

LANGUAGES = (
    "我们公司去年搬到了城市的另一边，所以现在每天上班要花一个多小时。虽然路上很累，但是我可以在地铁里看书。",
    "Вчера в нашем городе открылась новая библиотека. По словам директора, уже в первый день её посетили более тысячи "
    "человек, хотя на улице шёл сильный дождь.",
    "Los científicos advierten que la falta de lluvia podría afectar a la cosecha de este año. Por eso, el gobierno ha "
    "pedido a los vecinos que reduzcan el consumo de agua durante los meses de verano.",
    "يعمل أخي في مستشفى كبير في وسط المدينة، ويعود إلى البيت بعد منتصف الليل. قال لي إنه يريد أن يسافر هذا العام.",
    "Wer eine Wohnung mieten möchte, sollte den Vertrag genau lesen. Oft sind die Kosten für Heizung und Strom nicht "
    "enthalten, und die Kündigung ist erst nach einem Jahr möglich.",
    "この店のパンは朝早く行かないと売り切れてしまいます。私は毎週日曜日に、妹と一緒に自転車で買いに行っています。",
    "Depuis qu'elle a pris sa retraite, ma tante passe ses journées à peindre. Elle n'a jamais vendu un seul tableau, "
    "mais toute la famille en a reçu au moins deux pour Noël.",
    "भारत के कई राज्यों में इस साल अच्छी बारिश हुई है, जिससे किसान बहुत खुश हैं।",
    "어제는 친구와 함께 영화를 보러 갔습니다. 생각보다 재미있어서 시간이 가는 줄 몰랐어요.",
    "Η συνάντηση θα γίνει την επόμενη εβδομάδα, επειδή ο καθηγητής είναι άρρωστος και δεν μπορεί να έρθει.",
    "A prefeitura anunciou que a ponte ficará fechada até o fim de março. Os moradores não gostaram da notícia, "
    "porque o outro caminho é muito mais longo.",
    "Наступного тижня ми їдемо до бабусі в село. Вона вже пообіцяла, що спече пиріг із яблуками.",
    "ร้านอาหารนี้เปิดทุกวัน และมีคนมากินเยอะมากในตอนเย็น",
    "Il museo è chiuso il lunedì, ma negli altri giorni si può entrare senza prenotazione. I bambini sotto i dodici "
    "anni non pagano il biglietto.",
    "הילדים חזרו מבית הספר מוקדם, כי המורה שלהם לא הרגישה טוב.",
    "Yarın sabah erken kalkmam gerekiyor, çünkü otobüs saat altıda hareket ediyor. Biletleri geçen hafta almıştım.",
    "Nie wiem jeszcze, czy pojadę w tym roku na wakacje. Wszystko zależy od tego, ile będę miał pracy w sierpniu.",
    "Hôm nay trời rất đẹp nên chúng tôi quyết định đi bộ đến trường thay vì đi xe buýt.",
    "如果电脑无法启动，请先检查电源是否接好，然后按住开关十秒钟。问题仍然存在的话，请联系我们。",
    "Чтобы установить программу, скачайте файл с сайта и следуйте инструкциям на экране. Это займёт несколько минут.",
    "No sé cuánto tiempo estuvimos esperando, pero cuando por fin abrieron la puerta ya no quedaba nadie en la calle.",
    "أعلنت الوزارة أن المدارس ستفتح أبوابها في بداية الشهر القادم لجميع الطلاب.",
    "Die Forscher haben herausgefunden, dass Bienen sich Gesichter merken können. Warum das so ist, weiß noch niemand.",
    "会議は午後三時から始まる予定ですが、部長がまだ来ていないので、少し遅れるかもしれません。",
    "Le gouvernement a présenté mercredi un projet de loi qui vise à réduire les déchets dans les grandes villes.",
    "कृपया दरवाज़ा बंद कर दीजिए, बाहर बहुत ठंड है और बच्चा सो रहा है।",
    "회의가 끝나면 저에게 전화해 주세요. 물어보고 싶은 것이 있습니다.",
    "Το καλοκαίρι πηγαίνουμε πάντα στο νησί, όπου οι γονείς μου έχουν ένα μικρό σπίτι.",
    "আমার ছোট বোন গান গাইতে খুব ভালোবাসে।",
    "Saya sudah tinggal di kota ini selama lima tahun, tetapi belum pernah mengunjungi pantainya.",
    "Het regende de hele dag, dus we zijn thuis gebleven en hebben een spelletje gedaan. 🙂",
    "من هر روز صبح قبل از رفتن به سر کار یک فنجان چای می‌نوشم.",
    "Якщо у вас виникли запитання, напишіть нам, і ми відповімо протягом дня.",
    "ผมอยากเรียนภาษาใหม่ แต่ไม่ค่อยมีเวลา",
    "אני לא זוכר איפה שמתי את המפתחות של האוטו אתמול בערב.",
    "Bu kitabı okuduktan sonra tarihe olan ilgim arttı ve başka kaynaklar aramaya başladım.",
)
